// The two parties of each litmus test. They use the library's own loads, stores and fences.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

namespace epccl::litmus {

constexpr int kBlocks = 4;  // Each has a cell and signals of its own.
constexpr int kThreads = 128;
constexpr int kCellBytes = 8192;
constexpr int kSignalStride = 16;  // In words: a cache line each.
constexpr double kPatienceSeconds = 20;

enum class Write { kStores, kTma };
enum class Read { kLoads, kCpAsync, kTma };

// Each breaks what its test checks, to show that the test would notice.
enum class Flaw { kNone, kSignalsFirst, kCreditsFirst, kHalves };

struct Tally {
  uint32_t stale;        // Words from before the signal,
  uint32_t overwritten;  // and from after the credit.
  uint32_t torn;
  uint32_t timeOuts;
  uint32_t blocksDone;
};

// One party's view. In round n the writer fills every 32-bit word of a cell with n.
struct Side {
  std::byte* cells;
  uint64_t* ready;   // In the reader's memory.
  uint64_t* credit;  // In the writer's.
  Tally* tally;      // In the party's own.
  uint32_t rounds;
  Read read;
  Flaw flaw;
  Write write = Write::kStores;
};

enum class Role { kWritesCells, kReadsCells, kWritesPackets, kReadsPackets };

void loadKernels();  // On the current GPU, before any waits there.
void launch(Role role, const Side& side, cudaStream_t stream);

}  // namespace epccl::litmus
