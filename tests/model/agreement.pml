/* One step of src/gpu/push/agreement.cuh, with masking on. Every rank has pushed or staged, as it likes. The last
 * ranks are doubtful: each of the others may or may not leave them out, and one that is left out may stop at any
 * time, after which all learn of it.
 *
 * SPIN checks that the sound ranks all end, and that none of them lacks another's rows. */

#define RANKS 4
#define SOUND 2

/* FLAW=1 in the environment takes the telling away, to show that the check notices. */
#define NO_TELLING 1
byte flaw;

#define HAS(set, peer) (((set) >> (peer) & 1) != 0)
#define ALL ((1 << RANKS) - 1)
byte pushers;
byte evicted; /* by anybody */
byte stopped;
byte staged;             /* ranks whose rows lie in their rings */
byte toldStages[RANKS];  /* for each rank, those that have told it that they go on to stage */
byte toldGoesOn[RANKS];  /* and those that do not */

proctype rank(byte me) {
  byte present = ALL, alike, peer;
  bool stages;

  atomic {
    for (peer : SOUND .. RANKS - 1) {
      if
      :: peer != me && me < SOUND -> present = present & ~(1 << peer)
      :: true
      fi
    }
    peer = 0
  };
  stages = (present & ~pushers) != 0;
  if
  :: HAS(pushers, me) && flaw != NO_TELLING && (stages || present != ALL) ->
     alike = present & pushers & ~(1 << me);
     atomic {
       for (peer : 0 .. RANKS - 1) {
         if
         :: HAS(alike, peer) && stages -> toldStages[peer] = toldStages[peer] | 1 << me
         :: HAS(alike, peer) && !stages -> toldGoesOn[peer] = toldGoesOn[peer] | 1 << me
         :: else
         fi
       }
       peer = 0
     };
     if
     :: !stages
     :: stages && (alike & ~(toldStages[me] | toldGoesOn[me] | stopped)) == 0 ->
        if
        :: (alike & toldGoesOn[me]) != 0 -> stages = false; present = present & pushers
        :: else
        fi
     :: stages && HAS(evicted, me) -> goto leave
     fi
  :: else
  fi;
  evicted = evicted | (ALL & ~present);

  if
  :: !stages -> assert(me >= SOUND || (present & ((1 << SOUND) - 1)) == (1 << SOUND) - 1)
  :: stages ->
     staged = staged | 1 << me;
     if
     :: (present & ~(staged | stopped)) == 0
     :: HAS(evicted, me) -> goto leave
     fi
  fi;
end:
  HAS(evicted, me);
leave:
  stopped = stopped | 1 << me
}

init {
  c_code { now.flaw = getenv("FLAW") != NULL ? atoi(getenv("FLAW")) : 0; };
  select (pushers : 0 .. ALL);
  atomic { run rank(0); run rank(1); run rank(2); run rank(3) }
}
