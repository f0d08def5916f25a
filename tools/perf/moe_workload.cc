#include <algorithm>

#include "perf/moe_data.h"
#include "perf/nccl_moe.h"
#include "perf/workload.h"

namespace epccl::perf {
namespace {

// The two operations, one after the other.
Operation inSequence(std::string_view name, const Operation& first, const Operation& second) {
  const auto both = [](const Work& a, const Work& b) {
    return [a, b] {
      a();
      b();
    };
  };
  return {name,
          both(first.enqueue, second.enqueue),
          both(first.poisonOutputs, second.poisonOutputs),
          [a = first.countWrong, b = second.countWrong] { return a() + b(); },
          first.leastBytes + second.leastBytes,
          first.exchangedBytes + second.exchangedBytes};
}

class MoeWorkload final : public Workload {
 public:
  MoeWorkload(Rank& rank, const Options& options, int64_t tokens, epcclLayout_t layout)
      : rank_(rank), options_(options), tokens_(tokens), data_(rank, options, tokens, layout) {
    epcclShape_t shape = EPCCL_SHAPE_INITIALIZER;
    shape.experts = options.experts;
    shape.topk = options.topk;
    shape.layout = layout;
    shape.maxTokens = tokens;
    epcclPlan_t plan = nullptr;
    rank.check(epcclPlanCreate(&plan, rank.comm(), &shape), "epcclPlanCreate");
    plan_.reset(plan, epcclPlanDestroy);
  }

  [[nodiscard]] int64_t inputBytes() const override { return data_.tokens.buffer.bytes; }

  std::vector<Operation> operations(int sms) override {
    if (options_.reusePlan) rank_.together(dispatchCall(sms, 0));
    return {dispatch(sms), combine(sms), step(sms)};
  }

  Operation baseline(NcclExchange& nccl) override {
    Operation operation = step(0);
    operation.enqueue = [moe = std::make_shared<NcclMoe>(rank_, data_, nccl)] { moe->step(); };
    operation.countWrong = [this] { return data_.wrongInReceivedRows() + data_.wrongInResults(); };
    return operation;
  }

 private:
  [[nodiscard]] Operation dispatch(int sms) const {
    const int64_t rowBytes = data_.received.rowBytes() + (options_.fp8 ? data_.receivedScales.rowBytes() : 0);
    return {"dispatch",
            dispatchCall(sms, options_.reusePlan ? EPCCL_REUSE_ROUTING : 0),
            [this] { data_.poisonDispatchOutputs(); },
            [this] { return data_.wrongInReceivedRows() + data_.wrongInRoutingOutputs(); },
            inputBytes() + std::ssize(data_.arrivals().rows) * rowBytes,
            exchangedRows() * rowBytes};
  }

  [[nodiscard]] Operation combine(int sms) const {
    return {"combine",
            combineCall(sms),
            [this] { data_.poisonResults(); },
            [this] { return data_.wrongInResults(); },
            (std::ssize(data_.arrivals().rows) + tokens_) * options_.rowBytes(),
            exchangedRows() * options_.rowBytes()};
  }

  [[nodiscard]] Operation step(int sms) const { return inSequence("step", dispatch(sms), combine(sms)); }

  // The (token, rank) pairs that this rank sends or receives, whichever are more.
  [[nodiscard]] int64_t exchangedRows() const {
    int64_t sent = 0;
    for (int peer = 0; peer < rank_.count(); ++peer) {
      const std::vector<int32_t>& offsets = data_.routing().arrivals(peer).rankOffsets;
      sent += offsets[rank_.index() + 1] - offsets[rank_.index()];
    }
    return std::max<int64_t>(sent, data_.arrivals().rankOffsets.back());
  }

  [[nodiscard]] Work dispatchCall(int sms, unsigned flags) const {
    epcclDispatchIn_t in = EPCCL_DISPATCH_IN_INITIALIZER;
    in.flags = flags | EPCCL_WEIGHTED | splitFlag();
    in.sms = sms;
    in.tokens = tokens_;
    in.ids = data_.ids.data();
    in.weights = data_.weights.data<float>();
    in.rows = data_.tokens.buffer.data();
    in.type = options_.type.id;
    in.hidden = options_.hidden;
    in.quantize = options_.fp8 ? epcclQuantizeFp8Per128 : epcclQuantizeNone;

    epcclDispatchOut_t out = EPCCL_DISPATCH_OUT_INITIALIZER;
    out.rows = data_.received.buffer.data();
    out.capacity = data_.arrivals().capacity;
    out.scales = data_.receivedScales.buffer.data();
    out.ids = data_.receivedIds.buffer.data();
    out.weights = data_.receivedWeights.buffer.data<float>();
    out.expertCounts = data_.expertCounts.buffer.data<int32_t>();
    out.expertOffsets = data_.expertOffsets.buffer.data<int32_t>();
    out.waitNanoseconds = rank_.waits().data<int64_t>();
    return call(epcclDispatch, "epcclDispatch", in, out);
  }

  [[nodiscard]] Work combineCall(int sms) const {
    epcclCombineIn_t in = EPCCL_COMBINE_IN_INITIALIZER;
    in.flags = (data_.rankMajor() ? 0 : EPCCL_WEIGHTED) | splitFlag();
    in.sms = sms;
    in.rows = data_.expertRows.buffer.data();
    in.type = options_.type.id;
    in.hidden = options_.hidden;

    epcclCombineOut_t out = EPCCL_COMBINE_OUT_INITIALIZER;
    out.rows = data_.results.buffer.data();
    out.tokens = tokens_;
    out.waitNanoseconds = rank_.waits().data<int64_t>();
    return call(epcclCombine, "epcclCombine", in, out);
  }

  template <typename Function, typename In, typename Out>
  Work call(Function* function, const char* name, const In& in, const Out& out) const {
    return [=, this, stream = rank_.device().stream()] {
      rank_.check(function(plan_.get(), &in, &out, stream), name);
      if (options_.split) rank_.check(epcclComplete(plan_.get(), stream), "epcclComplete");
    };
  }

  [[nodiscard]] unsigned splitFlag() const { return options_.split ? EPCCL_SPLIT : 0; }

  Rank& rank_;
  const Options& options_;
  int64_t tokens_;
  MoeData data_;
  std::shared_ptr<epcclPlan> plan_;
};

}  // namespace

std::unique_ptr<Workload> makeMoeWorkload(Rank& rank, const Options& options, int64_t tokens,
                                          epcclLayout_t layout) {
  return std::make_unique<MoeWorkload>(rank, options, tokens, layout);
}

}  // namespace epccl::perf
