#include "support/combine.h"

#include <algorithm>

#include "reference/arithmetic.h"
#include "reference/workload.h"

namespace epccl::test {
namespace {

enum CombinePurpose : uint64_t { kCombinedRows = 21, kGrads, kFirstBias, kSecondBias, kTokenWeights };

}  // namespace

Combine::Combine(Rank& rank, const RoutingPtr& routing, const CombineOptions& options, uint64_t seed)
    : rank_(rank),
      options_(options),
      tokens_(options.tokenRoom >= 0 ? options.tokenRoom : routing->batch(rank.id).tokens),
      carriesGrads_((options.flags & EPCCL_WEIGHT_GRADS) != 0),
      nodes_(rank.nodes),
      block_(rank.engine, options.misalignment),
      rows_(block_.add("in.rows", options.type, routing->arrivals(rank.id).bufferRows, options.hidden)),
      grads_(block_.add("in.weightGrads", ncclFloat32, carriesGrads_ ? rows_.rows() : 0,
                        routing->shape().layout == epcclRankMajor ? routing->shape().topk : 1)),
      tokenWeights_(block_.add("in.tokenWeights", ncclFloat32,
                               (options.flags & EPCCL_TOKEN_WEIGHTS) != 0 ? tokens_ : 0,
                               routing->shape().topk)),
      firstBias_(block_.add("out.biases[0]", options.type, options.biases[0] ? tokens_ : 0, options.hidden)),
      secondBias_(block_.add("out.biases[1]", options.type, options.biases[1] ? tokens_ : 0, options.hidden)),
      sums_(block_.add("out.rows", options.type, tokens_, options.hidden)),
      outGrads_(block_.add("out.weightGrads", ncclFloat32,
                           carriesGrads_ && !options.omitOptionalOutputs ? tokens_ : 0,
                           routing->shape().topk)),
      waits_(block_.add("out.waitNanoseconds", ncclInt64, options.omitOptionalOutputs ? 0 : rank.ranks)),
      incomplete_(block_.add("out.incomplete", ncclInt32, options.omitOptionalOutputs ? 0 : 1)) {
  sums_.computed = true;
  sums_.explain = outGrads_.explain = [this](int64_t token) { return targetsOf(token); };
  load(routing, seed);

  in.flags = options.flags;
  in.sms = options.sms;
  in.rows = options.rowsAt != nullptr ? options.rowsAt : rows_.address();
  in.type = options.type;
  in.hidden = options.hidden;
  in.quantize = options.quantize;
  if (options.counterRows) {
    in.counters =
        writer_.emplace(rank, *routing, *options.counterRows, rows_, const_cast<void*>(in.rows)).counters();
    in.counterTarget = RowWriter::kTarget;
    in.counterRows = *options.counterRows;
  }
  in.weightGrads = grads_.address<float>();
  in.tokenWeights = tokenWeights_.address<float>();
  out.rows = sums_.address();
  out.tokens = tokens_;
  out.biases[0] = firstBias_.address();
  out.biases[1] = secondBias_.address();
  out.weightGrads = outGrads_.address<float>();
  out.waitNanoseconds = waits_.address<int64_t>();
  out.incomplete = incomplete_.address<int32_t>();
}

void Combine::makeRow(const reference::Target& target, int source, int64_t token, void* row) const {
  if (options_.makeRow) return options_.makeRow(target, source, token, row);
  fillRow(reference::mix(
              {seed_, kCombinedRows, static_cast<uint64_t>(target.rank), static_cast<uint64_t>(target.row)}),
          options_.extremeValues, options_.type, options_.hidden, row);
}

float Combine::weightGrad(const reference::Target& target, int slot) const {
  float value = 0;
  reference::fillRandom(reference::mix({seed_, kGrads, static_cast<uint64_t>(target.rank),
                                        static_cast<uint64_t>(target.row), static_cast<uint64_t>(slot)}),
                        ncclFloat32, 1, &value);
  return value;
}

std::string Combine::targetsOf(int64_t token) const {
  if (token >= routing_->batch(rank_.id).tokens) return " (unused)";
  std::string text = " (its slots' rank:row are";
  for (const auto& target : routing_->targets(rank_.id, token))
    text += join({" ", target.rank, ":", target.row});
  return text + ")";
}

void Combine::load(RoutingPtr routing, uint64_t seed) {
  routing_ = std::move(routing);
  seed_ = seed;
  const reference::Arrivals& arrivals = routing_->arrivals(rank_.id);
  REQUIRE(routing_->batch(rank_.id).tokens <= tokens_ && arrivals.bufferRows == rows_.rows());
  block_.reset();
  rows_.fill(Block::kNan);
  grads_.fill(Block::kNan);
  waits_.fill(0);
  const bool rankMajor = routing_->shape().layout == epcclRankMajor;
  for (const reference::Row& row : arrivals.rows) {
    if (row.source < 0) continue;
    const auto targets = routing_->targets(row.source, row.token);
    makeRow(targets[row.slot], row.source, row.token, rows_.image(row.index));
    for (int slot = 0; carriesGrads_ && slot < std::ssize(targets); ++slot) {
      if (targets[slot].rank != rank_.id || targets[slot].row != row.index) continue;
      grads_.setFloat(rankMajor ? row.index * std::ssize(targets) + slot : row.index,
                      weightGrad(targets[slot], slot));
    }
  }
  for (const auto& [bias, purpose] : {std::pair{&firstBias_, kFirstBias}, {&secondBias_, kSecondBias}}) {
    fillRow(reference::mix({seed_, purpose}), false, options_.type, bias->rows() * options_.hidden,
            bias->image());
  }
  reference::fillRandom(reference::mix({seed_, kTokenWeights, static_cast<uint64_t>(rank_.id)}), ncclFloat32,
                        tokenWeights_.rows() * routing_->shape().topk, tokenWeights_.image());
  block_.upload();
  if (options_.rowsAt != nullptr) rank_.engine.copy(options_.rowsAt, rows_.image(), rows_.bytes());
  if (writer_) writer_->reset(*routing_);
}

void Combine::run(epcclPlan_t plan, cudaStream_t stream) {
  if (writer_ && !options_.testWritesRows) {
    rank_.engine.synchronize();  // or the rows would mostly be there before the call starts
    writing_ = writer_->writeSoon(reference::mix({seed_, static_cast<uint64_t>(rank_.id)}));
  }
  rank_.launched(epcclCombine(plan, &in, &out, stream), "epcclCombine");
}

void Combine::download() {
  if (writing_.valid()) writing_.get();
  block_.download();
}

void Combine::check() {
  download();
  std::vector<std::byte> row(rows_.rowBytes());
  int64_t token = 0;
  const reference::Combine combine{
      options_.type,
      options_.hidden,
      (options_.flags & (EPCCL_WEIGHTED | EPCCL_TOKEN_WEIGHTS)) != 0,
      [&](const reference::Target& target) {
        makeRow(target, rank_.id, token, row.data());
        return row.data();
      },
      nodes_,
      {reinterpret_cast<const float*>(tokenWeights_.image()), tokenWeights_.bytes() / sizeof(float)},
      options_.quantize != epcclQuantizeNone};
  for (; token < routing_->batch(rank_.id).tokens; ++token) {
    reference::combineToken(*routing_, combine, rank_.id, token, sums_.image(token),
                            options_.biases[0] ? firstBias_.image(token) : nullptr,
                            options_.biases[1] ? secondBias_.image(token) : nullptr);
    const auto targets = routing_->targets(rank_.id, token);
    for (int slot = 0; carriesGrads_ && slot < std::ssize(targets); ++slot) {
      outGrads_.setFloat(token * std::ssize(targets) + slot,
                         targets[slot].row < 0 ? 0 : weightGrad(targets[slot], slot));
    }
  }
  for (int peer = 0; peer < waits_.rows(); ++peer)
    waits_.setInteger(peer, std::max<int64_t>(waitedFor(peer), 0));
  incomplete_.setInteger(0, 0);
  block_.verify("epcclCombine");
}

bool Combine::flaggedIncomplete() {
  download();
  return incomplete_.foundAt<int32_t>(0) == 1;
}

}  // namespace epccl::test
