/* How hosts agree on who is in a communicator (src/health), in three scenes. SPIN checks that:
 *
 *   hang    a rank that stops at any point of a step is evicted, and no other is (judge.cc);
 *   round   the ranks that go on reach one verdict, whenever another fails or is wrongly evicted (rounds.cc);
 *   cut     once a cut has healed, those that go on are one side, and the right one if both went on (gossip.cc).
 *
 * A datagram may be lost or late, so a rank hears the state of any other at any time, or never of one that has
 * stopped. Compile with -DHANG, -DROUND or -DCUT. */

/* FLAW in the environment takes one safeguard away, to show that the check notices. */
#define BLAMES_WAITERS 1
#define COUNTS_OWN_PAUSE 2
#define ANY_VOTE_WILL_DO 3
#define HEEDS_THE_EVICTED 4
#define IGNORES_DECISIONS 5
#define TELLS_NOBODY 6
#define ALWAYS_GIVES_WAY 7
byte flaw;

#ifdef CUT
#define RANKS 4
#else
#define RANKS 3
#endif
#define ALL ((1 << RANKS) - 1)
#define HAS(set, peer) (((set) >> (peer) & 1) != 0)
#define DOUBTFUL (RANKS - 1)
byte out[RANKS];

#ifdef HANG
#define STEPS 2
byte sent[RANKS * STEPS]; /* for each rank and step, those whose part it has */
byte waiting;             /* what a rank answers when it is asked */
bool hung;
#define AWAITED (ALL & ~sent[me * STEPS + step] & ~out[me])

/* Healthy ranks are far faster than the time-out, which thus expires only when nothing else can happen. */
proctype rank(byte me) {
  byte step, peer;
  for (step : 0 .. STEPS - 1) {
    for (peer : 0 .. RANKS - 1) {
      if
      :: me == DOUBTFUL -> hung = true; goto stopped
      :: sent[peer * STEPS + step] = sent[peer * STEPS + step] | 1 << me
      fi
    }
    waiting = waiting | 1 << me;
    do
    :: atomic { AWAITED == 0 -> waiting = waiting & ~(1 << me) }; break
    :: atomic { me == DOUBTFUL -> hung = true; waiting = waiting & ~(1 << me) }; goto stopped
    :: atomic {
         (timeout || flaw == COUNTS_OWN_PAUSE) && (AWAITED & (flaw == BLAMES_WAITERS -> ALL : ~waiting)) != 0 ->
         peer = AWAITED & (flaw == BLAMES_WAITERS -> ALL : ~waiting);
         assert(hung && peer == 1 << DOUBTFUL);
         out[me] = out[me] | peer
       }
    od
  }
stopped:
  skip
}
#endif

#ifdef ROUND
#define NONE 255
byte vote[RANKS] = NONE;
byte decision[RANKS] = NONE;
byte heard[RANKS * RANKS] = NONE; /* the latest vote that each has had from each */
#define CONCURS(peer) (peer == me || HAS(out[me], peer) || heard[me * RANKS + peer] == out[me] || \
                       (flaw == ANY_VOTE_WILL_DO && heard[me * RANKS + peer] != NONE))
#define HEEDS(peer) (!HAS(out[me], peer) || flaw == HEEDS_THE_EVICTED)
#define HAS_NEWS(peer) (HEEDS(peer) && !HAS(out[peer], me) && \
                        (heard[me * RANKS + peer] != vote[peer] || (out[peer] & ~out[me]) != 0 || \
                         (decision[peer] != NONE && flaw != IGNORES_DECISIONS)))

inline hear(peer) {
  out[me] = out[me] | out[peer];
  vote[me] = out[me];
  heard[me * RANKS + peer] = vote[peer];
  decision[me] = (flaw == IGNORES_DECISIONS -> NONE : decision[peer])
}

proctype rank(byte me) {
  vote[me] = out[me];
  do
  :: decision[me] != NONE -> break
  :: d_step { decision[me] == NONE && CONCURS(0) && CONCURS(1) && CONCURS(2) -> decision[me] = out[me] }
  :: d_step { decision[me] == NONE && HAS_NEWS((me + 1) % RANKS) -> hear((me + 1) % RANKS) }
  :: d_step { decision[me] == NONE && HAS_NEWS((me + 2) % RANKS) -> hear((me + 2) % RANKS) }
  :: d_step {
       decision[me] == NONE && me != DOUBTFUL && out[me] == 0 ->
       out[me] = 1 << DOUBTFUL;
       vote[me] = out[me]
     }
  :: me == DOUBTFUL -> break
  od;
  assert(decision[0] == NONE || decision[1] == NONE || decision[0] == decision[1])
}
#endif

#ifdef CUT
byte side; /* the ranks on one side of the cut */
byte failed;
bool healed;
bool bothWentOn; /* all ranks had evicted the other side before it healed */
#define COUNT(set) (((set) & 1) + ((set) >> 1 & 1) + ((set) >> 2 & 1) + ((set) >> 3 & 1))
#define LOWEST(set) ((set) & -(set))
#define PREVAILS(ours, theirs) (COUNT(ours) > COUNT(theirs) || \
                                (COUNT(ours) == COUNT(theirs) && ((ours) & LOWEST((ours) ^ (theirs))) != 0))
#define ACROSS(me) (HAS(side, me) -> ALL & ~side : side)
#define REACHES(peer) (!HAS(failed, peer) && (healed || !HAS(ACROSS(me), peer)))
#define REJECTS(peer) (HAS(out[peer], me) && flaw != TELLS_NOBODY)
#define WITHSTANDS(peer) (HAS(out[me], peer) && flaw != ALWAYS_GIVES_WAY && \
                          PREVAILS(ALL & ~out[me], ALL & ~out[peer]))
#define HEAR(peer) \
  :: d_step { REACHES(peer) && REJECTS(peer) && !WITHSTANDS(peer) -> failed = failed | 1 << me }; break \
  :: d_step { REACHES(peer) && !HAS(out[peer], me) && !HAS(out[me], peer) && (out[peer] & ~out[me]) != 0 -> \
              out[me] = out[me] | out[peer] }

proctype rank(byte me) {
end:
  do
  :: d_step { !healed && out[me] != ACROSS(me) -> out[me] = ACROSS(me) }
  HEAR((me + 1) % RANKS)
  HEAR((me + 2) % RANKS)
  HEAR((me + 3) % RANKS)
  od
}
#endif

init {
  byte me;
  c_code { now.flaw = getenv("FLAW") != NULL ? atoi(getenv("FLAW")) : 0; };
#ifdef CUT
  select (side : 1 .. ALL - 1);
#endif
  atomic { for (me : 0 .. RANKS - 1) { run rank(me) } }
#ifdef CUT
  atomic {
    healed = true;
    bothWentOn = out[0] != 0 && out[1] != 0 && out[2] != 0 && out[3] != 0
  };
  timeout;
  for (me : 0 .. RANKS - 1) {
    assert(HAS(failed, me) || (out[me] & ~failed) == 0)
  }
  assert(!bothWentOn || failed == (PREVAILS(side, ALL & ~side) -> ALL & ~side : side))
#endif
}
