// Asynchronous copies and relaxed stores. They land as late as the hardware may land them, and what a copy
// will overwrite in shared memory is poisoned as soon as it starts.
#include <emmintrin.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <utility>

#include "emulator/grid.h"

namespace epccl::emulator {
namespace {

constexpr uint32_t kVectorBytes = 16;
constexpr uint64_t kSeal = 0x5a;
constexpr uint32_t kMaxPhaseBytes = (1 << 20) - 1;
constexpr size_t kMaxEffectsBeforeStores = 96;  // beyond it stores land at once, which keeps scans short

Block& runningBlock() { return *currentGrid->warp->block; }

void checkAligned(const void* address, size_t bytes, size_t alignment, const char* what) {
  if (bytes == 0 || (reinterpret_cast<uintptr_t>(address) | bytes) % alignment != 0) {
    misuse("%s of %zu bytes at %p: both must be non-zero multiples of %zu", what, bytes, address, alignment);
  }
}

void checkShared(const void* address, size_t bytes, size_t alignment, const char* what) {
  checkAligned(address, bytes, alignment, what);
  const Allocation shared{reinterpret_cast<uintptr_t>(blockSharedMemory()), currentGrid->shape.sharedBytes};
  if (!shared.holds(address, bytes)) {
    misuse("%s of %zu bytes at offset %td leaves the block's shared memory", what, bytes,
           static_cast<const std::byte*>(address) - blockSharedMemory());
  }
}

void checkInitialised(const Mbarrier& barrier) {
  if (barrier.seal != kSeal) misuse("uses an mbarrier that is not initialised, or was overwritten");
}

void endPhaseIfComplete(Mbarrier& barrier) {
  checkInitialised(barrier);
  if (barrier.pending != 0 || barrier.bytes != 0) return;
  barrier.phase ^= 1;
  barrier.pending = barrier.count;
}

void start(Effect::Kind kind, uint64_t delay, const void* key, std::function<void()> land) {
  runningBlock().effects.push_back({kind, currentGrid->round + 1 + delay, key, std::move(land)});
  noteProgress();
}

template <class Predicate>
void landIf(Block& block, Predicate due) {
  std::erase_if(block.effects, [&](const Effect& effect) {
    if (!due(effect)) return false;
    effect.land();
    return true;
  });
}

template <class Word>
void storeWhole(void* word, uint64_t value) {
  std::atomic_ref(*static_cast<Word*>(word)).store(static_cast<Word>(value), std::memory_order_release);
}

void storeSoonOrLate(void* to, std::function<void()> store) {
  finishStores(to);
  if (currentGrid->below(2) == 0 || runningBlock().effects.size() > kMaxEffectsBeforeStores) {
    store();
    noteProgress();
  } else {
    start(Effect::kStore, currentGrid->delay(), to, std::move(store));
  }
}

}  // namespace

void landDueEffects(Grid& grid, Block& block) {
  if (block.effects.empty()) return;
  grid.progressed = true;
  landIf(block, [&](const Effect& effect) { return effect.dueRound <= grid.round; });
}

void checkGlobal(const void* address, size_t bytes, size_t alignment, const char* what) {
  checkAligned(address, bytes, alignment, what);
  std::vector<Allocation>& seen = currentGrid->seenAllocations;
  if (std::ranges::any_of(seen, [&](const Allocation& each) { return each.holds(address, bytes); })) return;
  const std::optional<Allocation> found = findAllocation(address);
  if (!found) misuse("%s at %p, which is not GPU or pinned memory", what, address);
  if (!found->holds(address, bytes)) {
    misuse("%s of %zu bytes at offset %zu overruns an allocation of %zu", what, bytes,
           reinterpret_cast<uintptr_t>(address) - found->start, found->bytes);
  }
  seen.push_back(*found);
}

void Mbarrier::init(uint32_t arrivals) {
  checkShared(this, sizeof *this, sizeof *this, "an mbarrier");
  if (arrivals == 0 || arrivals > 1024) misuse("initialises an mbarrier for %u arrivals", arrivals);
  *this = {.phase = 0, .count = arrivals, .pending = arrivals, .bytes = 0, .seal = kSeal};
}

void Mbarrier::arrive() {
  interleave();
  checkInitialised(*this);
  if (pending == 0) misuse("arrives at an mbarrier whose phase has had all its arrivals");
  --pending;
  endPhaseIfComplete(*this);
  noteProgress();
}

bool Mbarrier::hasEnded(uint32_t parity) const {
  interleave();  // so lanes of one warp may get different answers
  checkInitialised(*this);
  if (parity > 1) misuse("gives an mbarrier the parity %u", parity);
  return phase != parity;
}

void Mbarrier::wait(uint32_t parity) const {
  if (hasEnded(parity)) return;
  Grid& grid = *currentGrid;
  grid.running().awaited = this;
  grid.running().parity = parity;
  grid.warp->awaiting |= 1U << grid.lane;
  suspend();
}

void Mbarrier::tmaLoad(void* shared, const void* global, uint32_t size) {
  interleave();
  checkInitialised(*this);
  checkShared(shared, size, kVectorBytes, "tmaLoad");
  checkGlobal(global, size, kVectorBytes, "tmaLoad");
  if (bytes + size > kMaxPhaseBytes)
    misuse("has more than %u bytes in flight on an mbarrier", kMaxPhaseBytes);
  bytes += size;
  // Some read their source at once, to catch a load that starts too soon; the others as they land.
  std::vector<std::byte> early;
  const auto* source = static_cast<const std::byte*>(global);
  if (currentGrid->below(2) == 0) early.assign(source, source + size);
  std::memset(shared, kPoison, size);
  start(Effect::kLoad, currentGrid->delay(), nullptr, [=, this, early = std::move(early)] {
    std::memcpy(shared, early.empty() ? source : early.data(), size);
    bytes -= size;
    endPhaseIfComplete(*this);
  });
}

void startCpAsync(void* shared, const void* global) {
  checkShared(shared, kVectorBytes, kVectorBytes, "cpAsync");
  checkGlobal(global, kVectorBytes, kVectorBytes, "cpAsync");
  std::memset(shared, kPoison, kVectorBytes);
  currentGrid->running().vectorLoads.push_back({shared, global});
}

void Mbarrier::awaitCpAsync() {
  interleave();
  checkInitialised(*this);
  ++pending;
  auto loads = std::exchange(currentGrid->running().vectorLoads, {});
  start(Effect::kLoad, currentGrid->below(4), nullptr, [this, loads = std::move(loads)] {
    for (const VectorLoad& load : loads) std::memcpy(load.shared, load.global, kVectorBytes);
    --pending;
    endPhaseIfComplete(*this);
  });
}

std::atomic<bool> tmaStoresStall = false;

void startTmaStore(void* global, const void* shared, uint32_t bytes) {
  while (tmaStoresStall) rest();
  checkShared(shared, bytes, kVectorBytes, "tmaStore");
  checkGlobal(global, bytes, kVectorBytes, "tmaStore");
  Grid& grid = *currentGrid;
  const auto inFlight = std::make_shared_for_overwrite<std::byte[]>(bytes);
  const auto read = [=] { std::memcpy(inFlight.get(), shared, bytes); };
  // A store that nobody awaits stays in flight for long.
  const uint64_t readDelay = grid.below(32);
  if (grid.below(4) == 0) {
    read();
  } else {
    start(Effect::kBulkRead, readDelay, &grid.running(), read);
  }
  start(Effect::kBulkWrite, readDelay + grid.below(32), &grid.running(),
        [=] { std::memcpy(global, inFlight.get(), bytes); });
}

void finishTmaStores(bool readsOnly) {
  interleave();
  const Lane* const lane = &currentGrid->running();
  landIf(runningBlock(), [&](const Effect& effect) {
    return effect.key == lane && (effect.kind == Effect::kBulkRead || !readsOnly);
  });
}

void startStore(void* word, uint64_t value, size_t bytes) {
  interleave();
  if (bytes != sizeof(uint32_t) && bytes != sizeof(uint64_t)) misuse("stores a word of %zu bytes", bytes);
  checkGlobal(word, bytes, bytes, "storeRelaxed");
  const auto store = bytes == sizeof(uint32_t) ? storeWhole<uint32_t> : storeWhole<uint64_t>;
  storeSoonOrLate(word, [=] { store(word, value); });
}

// Processors with AVX make an aligned access of 16 bytes whole.
void startPacketStore(void* to, uint4 packet) {
  interleave();
  checkGlobal(to, sizeof packet, sizeof packet, "storePacket");
  storeSoonOrLate(to, [=] { *static_cast<volatile __m128i*>(to) = std::bit_cast<__m128i>(packet); });
}

uint4 loadWholePacket(const void* from) {
  interleave();
  checkGlobal(from, sizeof(uint4), sizeof(uint4), "loadPacket");
  const __m128i packet = *static_cast<const volatile __m128i*>(from);
  return std::bit_cast<uint4>(packet);
}

void finishStores(const void* word) {
  landIf(runningBlock(), [&](const Effect& effect) {
    return effect.kind == Effect::kStore && (word == nullptr || effect.key == word);
  });
}

}  // namespace epccl::emulator
