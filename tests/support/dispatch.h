// One rank's epcclDispatch or epcclRoute, with its buffers and the check of all that it writes.
#pragma once

#include <memory>
#include <vector>

#include "reference/quantizing.h"
#include "reference/routing.h"
#include "support/block.h"
#include "support/rank.h"

namespace epccl::test {

using RoutingPtr = std::shared_ptr<const reference::Routing>;

enum class Strides { kDense, kPadded, kColumnMajor };

inline constexpr uint32_t kOmitWaits = 1U << 9;  // in DispatchOptions::omitted

struct DispatchOptions {
  // The same on all ranks.
  unsigned flags = 0;
  ncclDataType_t type = ncclBfloat16;
  int64_t hidden = 64;
  ncclDataType_t scaleType = ncclFloat32;
  int64_t scaleCount = 0;
  epcclQuantize_t quantize = epcclQuantizeNone;
  epcclScaleFormat_t scaleFormat = epcclScaleFloat32;
  bool globalScales = false;  // with NVFP4: each rank has its own, which follows from the seed
  bool extremeValues = false;
  bool routeOnly = false;  // epcclRoute, of a routing that drops nothing
  std::function<void(int source, int64_t token, void* row)> makeRow;  // instead of random rows

  // Each rank's own choice.
  int sms = 0;
  ncclDataType_t idType = ncclInt64;
  int64_t tokenRoom = -1;  // if given, T; the token count is then in memory
  Strides scaleStrides = Strides::kDense;
  bool columnMajorScales = false;  // unless the flags swizzle them
  bool dotProducts = false;        // with EPCCL_SCALE_ROWS
  uint32_t omitted = 0;            // a bit for each optional output that is NULL
  int misalignment = 0;
  std::span<std::byte> place;  // for all buffers, if they fit
};

// Random numbers; if extreme, with some of any size, zeros, subnormals, infinities and NaN among them.
void fillRow(uint64_t key, bool extreme, ncclDataType_t type, int64_t hidden, void* row);

// " (from rank 1, token 5, slot 2)", for a row of this rank's output.
std::string originOf(const reference::Arrivals& arrivals, int64_t index);

class Dispatch {
 public:
  Dispatch(Rank& rank, const RoutingPtr& routing, const DispatchOptions& options = {}, uint64_t seed = 0);

  // New inputs and poisoned outputs in the same buffers, which the routing must fit.
  void load(RoutingPtr routing, uint64_t seed);
  void overwriteTokenCount(int32_t count);
  void run(epcclPlan_t plan) { run(plan, rank_.stream); }
  void run(epcclPlan_t plan, cudaStream_t stream);
  void check();  // once the call has finished
  void checkHostCounts(epcclPlan_t plan) const;

  // These hold after check().
  int64_t waitedFor(int peer) const { return waits_.foundAt<int64_t>(peer) - kEarlierTotal; }

  bool flaggedIncomplete();
  Block& block() { return block_; }

  epcclDispatchIn_t in = EPCCL_DISPATCH_IN_INITIALIZER;
  epcclDispatchOut_t out = EPCCL_DISPATCH_OUT_INITIALIZER;

 private:
  static constexpr int64_t kEarlierTotal = 1000;  // what counters that are added to start from

  const reference::Arrivals& arrivals() const { return routing_->arrivals(rank_.id); }
  bool has(unsigned flag) const { return (options_.flags & flag) != 0; }
  Buffer& addOptional(const char* name, ncclDataType_t type, int64_t rows, int64_t columns = 1);
  Buffer& addScaleOutput();
  reference::Quantizing quantizingOf(int source) const;
  int64_t scaleMatrices() const;
  void fillArguments();
  void makeRow(int source, int64_t token, void* row) const;
  void makeScales(int source, int64_t token, void* scales) const;
  void expectCounts();
  void expectRow(const reference::Row& row);
  void expectScales(const reference::Row& row);
  void expectSlots(const reference::Row& row);

  Rank& rank_;
  RoutingPtr routing_;
  const DispatchOptions options_;
  uint64_t seed_ = 0;
  uint32_t omitted_;
  const int64_t tokens_;
  const int64_t outRows_;
  const int64_t slots_;  // in a row of a slot array
  const int64_t outScaleCount_;
  const int outScaleBytes_;
  const int64_t scalePitch_;
  std::vector<std::byte> sentRow_;
  std::vector<uint32_t> sentScales_;

  Block block_;
  Buffer &deviceTokens_, &ids_, &placement_, &weights_, &rows_, &scales_, &globalScale_, &expertRows_;
  Buffer &outData_, &outScales_, &outIds_, &outWeights_, &sourceRanks_, &sourceTokens_, &weightGrads_;
  Buffer &expertCounts_, &expertOffsets_, &rankOffsets_, &demand_, &expertLoad_, &waits_, &incomplete_;
};

}  // namespace epccl::test
