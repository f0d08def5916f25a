/* The protocol of src/protocol between the ranks of a node: headers, banks, rings, credits, pushes and scrubbing, with
 * the watchdog's rule for a rank that has gone. Ranks make calls for ever, so step numbers wrap again and again.
 * Every call is split, as a whole call is two halves with nothing in between, and the halves come in any order
 * that the API allows. Any rank may die or abort at any moment.
 *
 * SPIN checks that no rank reads a slot that holds anything but the item it wants, and that none waits for ever.
 * Memory is sequentially consistent here, so fences are not checked, nor are rows that are read in place. */

#ifndef RANKS
#define RANKS 2 /* or 3 */
#define DEPTH 2 /* slots of a ring, and entries of a mailbox */
#define ITEMS 4 /* the most in a call */
#endif
#define BANKS 4
#define WRAP 16 /* stands for 2^32 */

/* FLAW=n in the environment takes one safeguard away, to show that the check notices. */
#define NO_CREDIT_WAIT 1
#define TWO_BANKS 2
#define NO_SCRUBBING 3
#define NO_WATCHDOG 4
#define NO_CREDITS 5
#define NO_TAG_SCRUBBING 6
#define SCRUBS_LIVE_TAGS 7
#define NO_FALLING_BACK 8
byte flaw;

/* The traffic of step s: calls that are empty, that fit the ring and that go round it, and items that skip a peer. */
#define IS_DISPATCH(s) ((s) % WRAP % 3 != 1)
#define TOKENS(s, from) (((s) % WRAP * 7 + (from) * 3) / 2 % (ITEMS + 1))
#define GOES(s, from, to, item) ((item) < TOKENS(s, from) && ((s) % WRAP + 2 * (item) + (to) + (item) / 2) % 5 != 0)
#define TERM(s, from, to, item, limit) ((item) < (limit) && GOES(s, from, to, item))
#define PAIR_ITEM(s, from, to, item) /* how many earlier items go the same way */ \
  (TERM(s, from, to, 0, item) + TERM(s, from, to, 1, item) + TERM(s, from, to, 2, item) + TERM(s, from, to, 3, item))

/* A signal is a value under the step that wrote it. */
#define WORD(s, value) ((s) % WRAP * 16 + (value))
#define IS_OF(word, s) ((word) / 16 == (s) % WRAP)
#define VALUE(word) ((word) % 16)
#define EXPIRED(s) WORD((s) + WRAP - 2, 0)
#define AGE(word, s) (((s) + WRAP - (word) / 16) % WRAP)
#define IS_ANCIENT(word, s) (AGE(word, s) > WRAP / 4 && AGE(word, s) < WRAP / 2)

#define BANK(s) ((s) % (flaw == TWO_BANKS -> 2 : BANKS))
#define BOX (1 + 2 * DEPTH)
#define SIGNALS (BANKS * RANKS * BOX)
#define SIGNAL(owner, s, peer, index) signals[(owner) * SIGNALS + (BANK(s) * RANKS + (peer)) * BOX + (index)]
#define HEADER(owner, s, peer) SIGNAL(owner, s, peer, 0)
#define READY(owner, s, peer, n) SIGNAL(owner, s, peer, 1 + (n) % DEPTH)
#define CREDIT(owner, s, peer, n) SIGNAL(owner, s, peer, 1 + DEPTH + (n) % DEPTH)
byte signals[RANKS * SIGNALS];

/* Dispatch uses a bank as one ring for all readers; the other operations give each reader a share. A slot's
 * content counts steps for twice as long as signals do, and so tells a step from its namesake. */
#define SHARE(s, owner, reader) (IS_DISPATCH(s) -> 0 : ((reader) + RANKS - 1 - (owner)) % RANKS)
#define SLOT(owner, s, reader, slot) \
  rings[(((owner) * BANKS + BANK(s)) * (RANKS - 1) + SHARE(s, owner, reader)) * DEPTH + (slot)]
#define CONTENT(s, item) ((s) * 8 + (item) + 1)
byte rings[RANKS * BANKS * (RANKS - 1) * DEPTH];

/* A rank may push a batch that fits the ring, and says so in its header. Unless all do, it stages after all. A
 * cell's tag is the turn of its bank, which comes round as often as signals do. */
#define PUSHES(s, from) (TOKENS(s, from) <= DEPTH && (s) % WRAP != 9 + (from))
#define PUSHED 8
#define CELL(owner, s, peer, n) inboxes[(((owner) * BANKS + BANK(s)) * RANKS + (peer)) * DEPTH + (n)]
#define CELLS (BANKS * RANKS * DEPTH)
#define TURN(s) ((s) % WRAP / BANKS)
#define TURNS_AGO(content, s) ((TURN(s) + WRAP / BANKS - TURN(((content) - 1) / 8)) % (WRAP / BANKS))
#define IS_SPENT(content, s) ((content) != 0 && (TURNS_AGO(content, s) == 2 || flaw == SCRUBS_LIVE_TAGS))
byte inboxes[RANKS * CELLS];

/* All ranks make the same calls in the same order: whoever gets to a launch first chooses it. */
mtype = { start, completeOlder, completeNewer };
#define LAUNCHES 16
mtype order[LAUNCHES];
byte followers[LAUNCHES];
byte finished[RANKS]; /* launches, modulo LAUNCHES */
byte gone = RANKS;    /* the rank that has died or aborted */
bool mortal;          /* else a death would be the way out of every deadlock */

hidden byte i, peer;

#define PEER(k) ((me + (k)) % RANKS)
#define IS_CREDITED(reader, n) \
  (flaw == NO_CREDIT_WAIT || IS_OF(CREDIT(me, step, reader, n), step) && VALUE(CREDIT(me, step, reader, n)) >= (n))

/* A dispatch has one stream of items, numbered 0; the others have stream k for PEER(k). */
#define STREAM_ITEMS(k) \
  (IS_DISPATCH(step) -> ((k) == 0 -> TOKENS(step, me) : 0) : ((k) == 0 -> 0 : PAIR_ITEM(step, me, PEER(k), ITEMS)))
#define HAS_READ(k, item) \
  ((k) >= RANKS || !GOES(step, me, PEER(k), item) || IS_CREDITED(PEER(k), PAIR_ITEM(step, me, PEER(k), item)))
#define SLOT_IS_FREE(k) \
  (staged[k] < DEPTH || \
   ((k) == 0 -> (HAS_READ(1, staged[0] - DEPTH) && HAS_READ(2, staged[0] - DEPTH)) : IS_CREDITED(PEER(k), staged[k] - DEPTH)))

inline fill(k) { SLOT(me, step, PEER(k), staged[k] % DEPTH) = CONTENT(step, staged[k]) }

inline announce(k) {
  for (peer : 0 .. RANKS - 1) {
    if
    :: k == 0 && peer != me && GOES(step, me, peer, staged[0]) ->
       READY(peer, step, me, PAIR_ITEM(step, me, peer, staged[0])) =
           WORD(step, PAIR_ITEM(step, me, peer, staged[0]) * 4 + staged[0] % DEPTH)
    :: k != 0 && peer == PEER(k) -> READY(peer, step, me, staged[k]) = WORD(step, staged[k] * 4 + staged[k] % DEPTH)
    :: else
    fi
  }
  staged[k]++
}

/* Items are read in any order, as a GPU's blocks do. */
#define BIT(k, n) (1 << (((k) - 1) * 4 + (n)))
#define MAY_READ(k, n) \
  ((unread & BIT(k, n)) != 0 && !allPushed && IS_OF(READY(me, step, PEER(k), n), step) && VALUE(READY(me, step, PEER(k), n)) / 4 == (n))
#define FOUND(k, n) SLOT(PEER(k), step, me, VALUE(READY(me, step, PEER(k), n)) % 4)

inline read(k, n) {
  i = n;
  do
  :: IS_DISPATCH(step) && !(GOES(step, PEER(k), me, i) && PAIR_ITEM(step, PEER(k), me, i) == n) && i < ITEMS -> i++
  :: else -> break
  od;
  stale = FOUND(k, n) != CONTENT(step, i);
  assert(!stale);
  if :: flaw != NO_CREDITS -> CREDIT(PEER(k), step, me, n) = WORD(step, n) :: else fi;
  unread = unread & ~BIT(k, n)
}

#define HAS_COME(k, n) \
  ((unread & BIT(k, n)) != 0 && allPushed && CELL(me, step, PEER(k), (n) % DEPTH) != 0 && \
   TURNS_AGO(CELL(me, step, PEER(k), (n) % DEPTH), step) == 0)

inline take(k, n) {
  stale = CELL(me, step, PEER(k), n % DEPTH) != CONTENT(step, n);
  assert(!stale);
  unread = unread & ~BIT(k, n)
}

#define STAGES(k) \
  :: d_step { (k) < RANKS && filled == 0 && staged[k] < STREAM_ITEMS(k) && SLOT_IS_FREE(k) -> fill(k); filled = (k) + 1 } \
  :: d_step { filled == (k) + 1 -> announce(k); filled = 0 }
#define READS(k, n) :: d_step { MAY_READ(k, n) -> read(k, n) } :: d_step { HAS_COME(k, n) -> take(k, n) }
#define READS_FROM(k) READS(k, 0) READS(k, 1) READS(k, 2) READS(k, 3)
#define HAS_JOINED(k) ((k) >= RANKS || IS_OF(HEADER(me, step, PEER(k)), step))
#define HAS_PUSHED(k) ((k) >= RANKS || VALUE(HEADER(me, step, PEER(k))) >= PUSHED)
#define ALL_STAGED(k) ((k) >= RANKS || staged[k] >= STREAM_ITEMS(k))

/* As in health/watchdog.cc: only a launch that the absent rank has not finished is given up. */
#define MUST_GIVE_UP \
  (flaw != NO_WATCHDOG && gone != RANKS && (finished[me] + LAUNCHES - finished[gone % RANKS]) % LAUNCHES < LAUNCHES / 2)
#define MAY_END :: d_step { mortal && gone == RANKS -> gone = me }; goto left :: MUST_GIVE_UP -> goto left

#define NOW order[finished[me]]
#define CHOOSES(launch, allowed) :: d_step { (NOW == 0 && (allowed)) || NOW == launch -> NOW = launch }

proctype rank(byte me) {
  byte next = WRAP - 3; /* the step to start, modulo 2 * WRAP */
  bool olderOpen, newerOpen; /* steps next - 2 and next - 1 await their second halves */
  byte step, unread, filled, staged[3];
  bool stale, allPushed;

  do
  :: if
     CHOOSES(start, !olderOpen);
        d_step { /* Scrubs a part of the signals, then sends headers and the items that need no credit. */
          step = next;
          for (i : 0 .. SIGNALS - 1) {
            if
            :: flaw != NO_SCRUBBING && i % 2 == step % 2 && IS_ANCIENT(signals[me * SIGNALS + i], step) ->
               signals[me * SIGNALS + i] = EXPIRED(step)
            :: else
            fi
          }
          for (i : me * CELLS .. (me + 1) * CELLS - 1) {
            if
            :: flaw != NO_TAG_SCRUBBING && i % 2 == step % 2 && IS_SPENT(inboxes[i], step) -> inboxes[i] = 0
            :: else
            fi
          }
          for (peer : 0 .. RANKS - 1) {
            HEADER(peer, step, me) = WORD(step, PAIR_ITEM(step, me, peer, ITEMS) + (PUSHES(step, me) -> PUSHED : 0))
          }
        };
        d_step {
          for (i : 0 .. RANKS - 1) {
            do
            :: !PUSHES(step, me) && staged[i] < DEPTH && staged[i] < STREAM_ITEMS(i) -> fill(i); announce(i)
            :: PUSHES(step, me) && i != 0 && staged[i] < PAIR_ITEM(step, me, PEER(i), ITEMS) ->
               CELL(PEER(i), step, me, staged[i]) = CONTENT(step, staged[i]);
               staged[i]++
            :: else -> break
            od
          }
          next = (next + 1) % (2 * WRAP);
          olderOpen = newerOpen;
          newerOpen = true
        };
        goto finish
     CHOOSES(completeOlder, olderOpen); d_step { step = (next + 2 * WRAP - 2) % (2 * WRAP); olderOpen = false }
     CHOOSES(completeNewer, newerOpen); d_step { step = (next + 2 * WRAP - 1) % (2 * WRAP); newerOpen = false }
     MAY_END
     fi;

     if
     :: d_step {
          HAS_JOINED(1) && HAS_JOINED(2) ->
          allPushed = HAS_PUSHED(0) && HAS_PUSHED(1) && HAS_PUSHED(2);
          for (i : 0 .. RANKS - 1) { staged[i] = (HAS_PUSHED(0) && !allPushed && flaw != NO_FALLING_BACK -> 0 : DEPTH) }
          for (i : 1 .. RANKS - 1) { unread = unread | (BIT(i, VALUE(HEADER(me, step, PEER(i))) % PUSHED) - BIT(i, 0)) }
          skip
        }
     MAY_END
     fi;
     do
     STAGES(0) STAGES(1) READS_FROM(1)
#if RANKS > 2
     STAGES(2) READS_FROM(2)
#endif
     :: unread == 0 && ALL_STAGED(0) && ALL_STAGED(1) && ALL_STAGED(2) -> break
     MAY_END
     od;
     skip;

finish:
     skip;
     d_step {
       step = 0; allPushed = false; staged[0] = 0; staged[1] = 0; staged[2] = 0;
       followers[finished[me]] = (followers[finished[me]] + 1) % RANKS;
       NOW = (followers[finished[me]] == 0 -> 0 : NOW);
       finished[me] = (finished[me] + 1) % LAUNCHES
     }
  od;
left:
  skip
}

init {
  c_code { now.flaw = getenv("FLAW") != NULL ? atoi(getenv("FLAW")) : 0; };
  d_step {
    for (peer : 0 .. RANKS - 1) {
      for (i : 0 .. SIGNALS - 1) { signals[peer * SIGNALS + i] = EXPIRED(WRAP - 3) }
    }
    skip
  };
  if :: mortal = false :: flaw != NO_CREDITS -> mortal = true fi;
  atomic { run rank(0); run rank(1); if :: RANKS > 2 -> run rank(2) :: else fi }
}
