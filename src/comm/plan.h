#pragma once

#include <memory>
#include <variant>

#include "comm/communicator.h"
#include "comm/plan_content.h"
#include "protocol/calls.h"

namespace epccl::comm {

// A plan on the host: its memory, what that holds, and its split call. It takes calls that have been checked,
// and hands them to the engine, whole or in halves. It may be destroyed after its communicator.
class Plan {
 public:
  // `shape` is a view without memory.
  static size_t bytesFor(PlanView shape, const WorkspaceMap& map);

  // In memory of its own.
  Plan(std::shared_ptr<Communicator> communicator, const PlanView& shape);
  // In the caller's memory, of bytesFor(). `unmapped`: see UnmappedError.
  Plan(std::shared_ptr<Communicator> communicator, const PlanView& shape, std::byte* memory, bool unmapped);
  Plan(const Plan&) = delete;
  Plan& operator=(const Plan&) = delete;

  [[nodiscard]] Communicator& communicator() const { return *communicator_; }
  [[nodiscard]] const PlanView& view() const { return view_; }
  [[nodiscard]] const PlanContent& content() const { return content_; }
  // When the plan was created, so each call must check its memory.
  [[nodiscard]] bool wasUnmapped() const { return wasUnmapped_; }

  // These throw unless the plan may take a new call, or be destroyed.
  void checkReady() const;
  void checkDestroyable() const;

  // The header fields and options that route, dispatch and combine have in common.
  [[nodiscard]] CallCommon describeCall(Operation operation, unsigned flags, int sms) const;
  // For a call that moves no rows.
  [[nodiscard]] Tiling tilingWithoutRows() const;

  void dispatch(DispatchCall& call, cudaStream_t stream);  // or route; adds where the host's counts go
  void combine(const CombineCall& call, cudaStream_t stream);
  void complete(cudaStream_t stream);  // what remains of the split call

  // Of the latest call with EPCCL_HOST_COUNTS. Any of the arguments may be null.
  void waitCounts(int64_t* demand, int64_t* recvTokens, int32_t* expertCounts) const;

 private:
  // A combine whose weights travel to the experts in a step of their own. If split, it does nothing until it
  // is completed.
  struct WeightsThenCombine {
    DispatchCall weights;
    CombineCall combine;
  };
  struct FinishedEarly {};  // see InFlightCalls::finishEarly()

  void placeIn(std::byte* memory);
  void checkNoSplitCall() const;
  [[nodiscard]] bool hasSplitCall() const {
    return !std::holds_alternative<std::monostate>(split_) &&
           splitLife_ == communicator_->inFlightCalls().life();
  }
  [[nodiscard]] bool splitCallOwesCounts() const;

  [[nodiscard]] CombineCall forSecondHalf(CombineCall call) const;
  [[nodiscard]] bool takesTwoSteps(const CombineCall& call) const;
  [[nodiscard]] WeightsThenCombine inTwoSteps(CombineCall combine) const;
  void runBoth(const WeightsThenCombine& calls, cudaStream_t stream);

  template <class Call>
  void noteInFlight(const Call& call, Half half);
  template <class Call>
  bool runSecondHalfOf(cudaStream_t stream);
  bool runSecondHalf(cudaStream_t stream);  // false if there is none

  std::shared_ptr<Communicator> communicator_;
  std::unique_ptr<Memory> memory_;  // null if it is the caller's
  bool wasUnmapped_ = false;
  PlanView view_;
  PlanContent content_;
  HostCounts::Request countsRequest_ = 0;

  std::variant<std::monostate, DispatchCall, CombineCall, WeightsThenCombine, FinishedEarly> split_;
  size_t splitPlace_ = 0;  // in InFlightCalls
  uint64_t splitLife_ = 0;
};

}  // namespace epccl::comm
