// The part of a workspace into which peers push small batches, with no fence and no signal behind them.
//
// Everything in it is written and read whole, as a 16-byte packet or an 8-byte word, and ends in a 16-bit tag
// of the step. So each proves by itself that it has come, whatever bits the rows hold. Packets and words lie
// apart, so that no call's data can sit where another call looks for a tag.
//
// A row travels in strips. A lane has up to kStripRounds packets of a strip, and one word for the bytes that
// their tags displace.
#pragma once

#include <cstdint>

#include "protocol/portable.h"
#include "protocol/signal.h"

namespace epccl {

inline constexpr uint32_t kPacketBytes = 16;
inline constexpr uint32_t kWordBytes = 8;
inline constexpr int kStripRounds = 3;
inline constexpr uint32_t kStripLanes = 32;
inline constexpr uint32_t kRoundBytes = kStripLanes * kPacketBytes;
inline constexpr uint32_t kStripBytes = kStripRounds * kRoundBytes;
// With a link delay, one more holds the time at which the strip is due (gpu/channel/wire.cuh).
inline constexpr uint32_t kStripWords = kStripLanes + (kLinkDelayNs != 0 ? 1 : 0);

inline constexpr int kDefaultPushTokens = 256;  // the largest batch that is pushed over real links

// A tag is the upper half of the last 32 bits. It counts a bank's turns, and is never 0 as new memory is.
inline constexpr uint32_t kTagMask = 0xffff0000U;
inline constexpr uint32_t kTagSteps = kBanks << 15;  // after which a tag comes round again
EPCCL_HD constexpr uint32_t tagOf(uint32_t step) { return (1U << 15 | step % kTagSteps / kBanks) << 16; }
EPCCL_HD constexpr bool hasTag(uint32_t last, uint32_t tag) { return ((last ^ tag) & kTagMask) == 0; }

// Each step therefore inspects some of its rank's tags, all of them within kInboxScrubSteps, and clears those
// of steps that are over. The steps that may be in flight are within a turn of this one.
inline constexpr uint32_t kInboxScrubSteps = kTagSteps / 2;
EPCCL_HD constexpr bool isSpent(uint32_t last, uint32_t step) {
  const uint32_t turnsAgo = ((tagOf(step) >> 16) - (last >> 16) + 1) % (kTagSteps / kBanks);
  return (last & kTagMask) != 0 && turnsAgo > 2;
}

// Byte offsets into a workspace. Each source has a share of each bank, and writes no other.
struct InboxMap {
  uint64_t offset;
  uint32_t sharePacketBytes;  // 0: there is no inbox
  uint32_t shareWordBytes;
  uint32_t packetBytes;  // of all shares; their words follow
  uint32_t bytes;

  // The largest that takes at most `bytes`.
  static InboxMap make(uint64_t offset, uint64_t bytes, int ranks);
  // What it takes for each source to have room for so many rows, with their slots or weights.
  static uint64_t bytesFor(int ranks, int64_t rows, int64_t rowBytes);

  EPCCL_HD uint32_t packets() const { return packetBytes / kPacketBytes; }
  EPCCL_HD uint32_t tags() const { return packets() + (bytes - packetBytes) / kWordBytes; }

  // These count from `offset`.
  EPCCL_HD static uint32_t shareOf(uint32_t step, int source) { return source * kBanks + step % kBanks; }
  EPCCL_HD uint32_t packetsOf(uint32_t share) const { return share * sharePacketBytes; }
  EPCCL_HD uint32_t wordsOf(uint32_t share) const { return packetBytes + share * shareWordBytes; }
  // The 32 bits that hold one of the tags().
  EPCCL_HD uint32_t tagAt(uint32_t index) const {
    const uint32_t end =
        index < packets() ? (index + 1) * kPacketBytes : wordsOf(0) + (index - packets() + 1) * kWordBytes;
    return end - uint32_t{sizeof(uint32_t)};
  }
};

// How a call divides a share into cells, each for one row. All ranks derive it from agreed values.
//
//   packets   the row, then `extraPackets`: in dispatch, one for each slot
//   words     kStripWords for each strip, then `extraWords`: the scales in dispatch, the weights in combine
struct InboxCells {
  uint32_t count;
  uint32_t rowBytes;
  uint32_t strips;
  uint32_t packetBytes;  // of a cell
  uint32_t wordBytes;

  static InboxCells make(const InboxMap& inbox, int64_t rowBytes, uint32_t extraPackets, int64_t extraWords);
};

}  // namespace epccl
