#include <algorithm>

#include "perf/moe_data.h"
#include "perf/nccl_moe.h"
#include "perf/replica_work.h"
#include "perf/workload.h"
#include "protocol/topology.h"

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
  std::vector<Traffic> traffic = first.traffic;
  traffic.insert(traffic.end(), second.traffic.begin(), second.traffic.end());
  return {name,
          both(first.enqueue, second.enqueue),
          both(first.poisonOutputs, second.poisonOutputs),
          [a = first.countWrong, b = second.countWrong] { return a() + b(); },
          first.leastBytes + second.leastBytes,
          first.exchangedBytes + second.exchangedBytes,
          traffic,
          first.netRows + second.netRows,
          first.expertRows ? first.expertRows : second.expertRows};
}

std::vector<reference::Batch> makeBatches(int ranks, const Options& options, int64_t tokens) {
  std::vector<reference::Batch> batches;
  batches.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    batches.push_back(
        reference::makeBatch(kSeed, rank, tokens, options.experts, options.topk, options.routing));
  return batches;
}

// With replicas, the plan's experts are their places.
reference::Routing route(std::vector<reference::Batch> batches, const Options& options, epcclLayout_t layout,
                         const ReplicaWork* work) {
  reference::Shape shape{static_cast<int>(batches.size()), options.experts, options.topk, layout};
  if (work == nullptr) return {shape, std::move(batches)};
  shape.experts = work->replicas().places();
  return {shape, reference::fillQuotas(work->replicas(), std::move(batches))};
}

std::vector<int64_t> scaled(std::vector<int64_t> counts, int64_t factor) {
  for (int64_t& count : counts) count *= factor;
  return counts;
}

class MoeWorkload final : public Workload {
 public:
  MoeWorkload(Rank& rank, const Options& options, const std::vector<reference::Batch>& batches,
              epcclLayout_t layout)
      : rank_(rank),
        options_(options),
        tokens_(batches.front().tokens),
        replicas_(options.replicas != 0 ? std::make_unique<ReplicaWork>(rank, options, batches) : nullptr),
        data_(rank, options, route(batches, options, layout, replicas_.get())) {
    epcclShape_t shape = EPCCL_SHAPE_INITIALIZER;
    shape.experts = data_.routing().shape().experts;
    shape.topk = options.topk;
    shape.layout = layout;
    shape.maxTokens = std::max(tokens_, options.maxTokens);
    shape.direct = options.direct ? 1 : 0;
    epcclPlan_t plan = nullptr;
    rank.check(epcclPlanCreate(&plan, rank.comm(), &shape), "epcclPlanCreate");
    plan_.reset(plan, epcclPlanDestroy);
    countLinkRows();
  }

  [[nodiscard]] int64_t inputBytes() const override { return data_.tokens.buffer.bytes; }

  std::vector<Operation> operations(int sms) override {
    if (options_.reusePlan) rank_.together(dispatchCall(sms, 0));
    if (!replicas_) return {dispatch(sms), combine(sms), step(sms)};
    const Operation balance = replicas_->balance(sms, data_.ids, data_.routing().batch(rank_.index()).ids);
    const Operation balanced = inSequence("balanced", balance, dispatch(sms));
    return {balance,
            dispatch(sms),
            balanced,
            replicas_->copyWeights(sms),
            replicas_->addGradients(sms),
            combine(sms),
            inSequence("step", balanced, combine(sms))};
  }

  Operation baseline(NcclExchange& nccl) override {
    Operation operation = step(0);
    operation.netRows = 0;
    operation.enqueue = [moe = std::make_shared<NcclMoe>(rank_, data_, nccl)] { moe->step(); };
    operation.countWrong = [this] { return data_.wrongInReceivedRows() + data_.wrongInResults({}); };
    return operation;
  }

 private:
  [[nodiscard]] Operation dispatch(int sms) const {
    const int64_t rowBytes = data_.dispatchedRowBytes();
    const unsigned flags =
        (options_.reusePlan ? EPCCL_REUSE_ROUTING : 0) | (options_.backward ? EPCCL_SCALE_ROWS : 0);
    const int passes = options_.backward ? 2 : 1;  // the experts' rows are read too
    return {"dispatch",
            dispatchCall(sms, flags),
            [this] { data_.poisonDispatchOutputs(); },
            [this] { return data_.wrongInReceivedRows() + data_.wrongInRoutingOutputs(); },
            inputBytes() + std::ssize(data_.arrivals().rows) * rowBytes * passes,
            exchangedRows() * rowBytes,
            {{"dispatch", scaled(rowsOut_, rowBytes), scaled(rowsIn_, rowBytes)}},
            netRows_,
            [this] { return data_.countedRows(); }};
  }

  [[nodiscard]] Operation combine(int sms) const {
    const int64_t sumBytes = data_.combinedRowBytes();
    return {"combine",
            combineCall(sms),
            [this] { data_.poisonResults(); },
            [this] { return data_.wrongInResults(rank_.nodes()); },
            (std::ssize(data_.arrivals().rows) + tokens_) * options_.rowBytes() + data_.bias.buffer.bytes,
            exchangedRows() * sumBytes,
            {{"combine", scaled(rowsIn_, sumBytes), scaled(rowsOut_, sumBytes)}},
            netRows_};
  }

  [[nodiscard]] Operation step(int sms) const { return inSequence("step", dispatch(sms), combine(sms)); }

  void countLinkRows() {
    const Topology topology(rank_.nodes().nodeOfRank);
    const NetPath path = options_.direct ? NetPath::kDirect : NetPath::kRelay;
    const auto rows = [&](int source, int destination) {
      int64_t count = 0;
      if (topology.link(source, destination, path).via != destination) return count;
      const auto wants = [&](const reference::Target& target) {
        return topology.link(source, target.rank, path).via == destination;
      };
      for (int64_t token = 0; token < tokens_; ++token) {
        count += std::ranges::any_of(data_.routing().targets(source, token), wants) ? 1 : 0;
      }
      return count;
    };
    for (int peer = 0; peer < rank_.count(); ++peer) {
      rowsOut_.push_back(rows(rank_.index(), peer));
      rowsIn_.push_back(rows(peer, rank_.index()));
    }
    netRows_ = data_.routing().netRows(rank_.nodes());
  }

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
    in.flags = flags | (options_.tokenWeights ? 0 : EPCCL_WEIGHTED) |
               (options_.swizzle ? EPCCL_SWIZZLE_SCALES : 0) | splitFlag();
    in.sms = sms;
    in.tokens = tokens_;
    in.ids = data_.ids.data();
    in.weights = data_.weights.data<float>();
    in.rows = data_.tokens.buffer.data();
    in.type = options_.type.id;
    in.hidden = options_.hidden;
    in.quantize = options_.quantize;
    if (in.quantize == epcclQuantizeNvfp4) in.globalScale = data_.globalScale.data<float>();

    epcclDispatchOut_t out = EPCCL_DISPATCH_OUT_INITIALIZER;
    out.rows = data_.received.buffer.data();
    out.capacity = data_.arrivals().capacity;
    out.scales = data_.receivedScales.buffer.data();
    out.ids = data_.receivedIds.buffer.data();
    out.weights = data_.receivedWeights.buffer.data<float>();
    out.expertRows = data_.expertRows.buffer.data();
    out.weightGrads = data_.products.buffer.data<float>();
    out.expertCounts = data_.expertCounts.buffer.data<int32_t>();
    out.expertOffsets = data_.expertOffsets.buffer.data<int32_t>();
    out.waitNanoseconds = rank_.waits().data<int64_t>();
    return call(epcclDispatch, "epcclDispatch", in, out);
  }

  [[nodiscard]] Work combineCall(int sms) const {
    epcclCombineIn_t in = EPCCL_COMBINE_IN_INITIALIZER;
    const unsigned weights = options_.tokenWeights ? EPCCL_TOKEN_WEIGHTS : EPCCL_WEIGHTED;
    in.flags = (data_.weighted() ? weights : 0) | (options_.backward ? EPCCL_WEIGHT_GRADS : 0) | splitFlag();
    in.weightGrads = data_.slotGrads.buffer.data<float>();
    in.tokenWeights = data_.weights.data<float>();
    in.sms = sms;
    in.rows = data_.expertRows.buffer.data();
    in.type = options_.type.id;
    in.hidden = options_.hidden;
    in.quantize = options_.fp8Combine ? epcclQuantizeFp8Per128 : epcclQuantizeNone;
    if (options_.counters) {
      in.counters = data_.counters.data<int32_t>();
      in.counterTarget = MoeData::kCounterTarget;
      in.counterRows = MoeData::kCounterRows;
    }

    epcclCombineOut_t out = EPCCL_COMBINE_OUT_INITIALIZER;
    out.rows = data_.results.buffer.data();
    out.tokens = tokens_;
    out.biases[0] = data_.bias.buffer.data();
    out.weightGrads = data_.tokenGrads.buffer.data<float>();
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
  std::unique_ptr<ReplicaWork> replicas_;
  MoeData data_;
  std::shared_ptr<epcclPlan> plan_;
  std::vector<int64_t> rowsOut_;  // that dispatch sends over the network to each rank
  std::vector<int64_t> rowsIn_;
  int64_t netRows_ = 0;
};

}  // namespace

std::unique_ptr<Workload> makeMoeWorkload(Rank& rank, const Options& options, int64_t tokens,
                                          epcclLayout_t layout) {
  return std::make_unique<MoeWorkload>(rank, options, makeBatches(rank.count(), options, tokens), layout);
}

}  // namespace epccl::perf
