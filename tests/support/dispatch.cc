#include "support/dispatch.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "reference/arithmetic.h"
#include "reference/numbers.h"
#include "reference/workload.h"

namespace epccl::test {
namespace {

using reference::elementBytes;

constexpr int64_t kScalePadding = 3;

enum Purpose : uint64_t { kRows = 11, kScales, kExpertRows, kGlobalScale };

uint64_t keyOf(uint64_t seed, Purpose purpose, int rank, int64_t row) {
  return reference::mix({seed, purpose, static_cast<uint64_t>(rank), static_cast<uint64_t>(row)});
}

void setAll(Buffer& buffer, const std::vector<int32_t>& values, int64_t addend = 0) {
  for (int64_t i = 0; i < std::ssize(values); ++i) buffer.setInteger(i, values[i] + addend);
}

}  // namespace

void fillRow(uint64_t key, bool extreme, ncclDataType_t type, int64_t hidden, void* row) {
  reference::fillRandom(key, type, hidden, row);
  if (!extreme || !reference::isSummable(type) || hidden == 0) return;
  reference::Random random(key);
  std::vector<float> values(hidden);
  reference::toFloats(row, type, values);
  const float size = random.pick({1.0F, 1.0F, 0.0F, 0x1p-20F, 0x1p-128F, 0x1p13F, 0x1p125F});
  for (float& value : values) value *= size;
  for (int64_t count = random.between(0, 3); count > 0; --count) {
    values[random.between(0, hidden - 1)] =
        random.pick({0.0F, -0.0F, INFINITY, -INFINITY, NAN, 448.0F, -896.0F, 65504.0F, FLT_MIN});
  }
  reference::fromFloats(values, type, row);
}

std::string originOf(const reference::Arrivals& arrivals, int64_t index) {
  const auto row = std::ranges::find(arrivals.rows, index, &reference::Row::index);
  if (row == arrivals.rows.end()) return " (unused)";
  if (row->source < 0) return " (an alignment gap)";
  return join({" (from rank ", row->source, ", token ", row->token, ", slot ", row->slot, ")"});
}

Dispatch::Dispatch(Rank& rank, const RoutingPtr& routing, const DispatchOptions& options, uint64_t seed)
    : rank_(rank),
      routing_(routing),
      options_(options),
      omitted_(options.omitted),
      tokens_(options.tokenRoom >= 0 ? options.tokenRoom : routing->batch(rank.id).tokens),
      outRows_(options.routeOnly ? 0 : arrivals().bufferRows),
      slots_(routing->shape().layout == epcclRankMajor ? routing->shape().topk : 1),
      outScaleCount_(options.scaleCount + quantizingOf(rank.id).scaleCount(options.hidden)),
      outScaleBytes_(options.scaleCount != 0 ? elementBytes(options.scaleType)
                                             : quantizingOf(rank.id).scaleBytes()),
      scalePitch_(
          options.columnMajorScales && !has(EPCCL_SWIZZLE_SCALES) ? arrivals().capacity + kScalePadding : 0),
      sentRow_(options.hidden * elementBytes(options.type)),
      sentScales_(outScaleCount_),
      block_(rank.engine, options.misalignment, options.place),
      deviceTokens_(block_.add("in.deviceTokens", ncclInt32, options.tokenRoom >= 0 ? 1 : 0)),
      ids_(block_.add("in.ids", options.idType, has(EPCCL_REUSE_ROUTING) ? 0 : tokens_,
                      routing->shape().topk)),
      placement_(block_.add("in.placement", ncclInt32,
                            has(EPCCL_REUSE_ROUTING) ? 0 : std::ssize(routing->shape().placement))),
      weights_(
          block_.add("in.weights", ncclFloat32, has(EPCCL_WEIGHTED) ? tokens_ : 0, routing->shape().topk)),
      rows_(block_.add("in.rows", options.type, options.routeOnly ? 0 : tokens_, options.hidden)),
      scales_(block_.add("in.scales", options.scaleType,
                         options.scaleCount == 0 ? 0 : tokens_ + kScalePadding,
                         options.scaleCount + kScalePadding)),
      globalScale_(block_.add("in.globalScale", ncclFloat32, options.globalScales ? 1 : 0)),
      expertRows_(
          block_.add("out.expertRows", options.type, options.dotProducts ? outRows_ : 0, options.hidden)),
      outData_(block_.add("out.rows", options.quantize == epcclQuantizeNone ? options.type : ncclUint8,
                          outRows_, quantizingOf(rank.id).codeBytes(options.hidden))),
      outScales_(addScaleOutput()),
      outIds_(addOptional("out.ids", options.idType, outRows_, slots_)),
      outWeights_(addOptional("out.weights", ncclFloat32, has(EPCCL_WEIGHTED) ? outRows_ : 0, slots_)),
      sourceRanks_(addOptional("out.sourceRanks", ncclInt32, outRows_)),
      sourceTokens_(addOptional("out.sourceTokens", ncclInt32, outRows_)),
      weightGrads_(block_.add("out.weightGrads", ncclFloat32, options.dotProducts ? outRows_ : 0, slots_)),
      expertCounts_(addOptional("out.expertCounts", ncclInt32, routing->shape().localExperts)),
      expertOffsets_(addOptional("out.expertOffsets", ncclInt32, routing->shape().localExperts + 1)),
      rankOffsets_(addOptional("out.rankOffsets", ncclInt32, rank.ranks + 1)),
      demand_(addOptional("out.demand", ncclInt64, 1)),
      expertLoad_(
          addOptional("out.expertLoad", ncclInt64, options.routeOnly ? 0 : routing->shape().localExperts)),
      waits_(addOptional("out.waitNanoseconds", ncclInt64, rank.ranks)),
      incomplete_(addOptional("out.incomplete", ncclInt32, 1)) {
  outData_.computed = has(EPCCL_SCALE_ROWS);
  weightGrads_.computed = true;
  for (Buffer* buffer : {&outData_, &outIds_, &outWeights_, &sourceRanks_, &sourceTokens_, &weightGrads_}) {
    buffer->explain = [this](int64_t row) { return originOf(arrivals(), row); };
  }
  block_.reset();
  fillArguments();
  load(routing, seed);
}

Buffer& Dispatch::addOptional(const char* name, ncclDataType_t type, int64_t rows, int64_t columns) {
  const bool omitted = (omitted_ & 1) != 0;
  omitted_ >>= 1;
  return block_.add(name, type, omitted ? 0 : rows, columns);
}

int64_t Dispatch::scaleMatrices() const {
  return routing_->shape().layout == epcclMasked ? routing_->shape().localExperts : 1;
}

Buffer& Dispatch::addScaleOutput() {
  if (has(EPCCL_SWIZZLE_SCALES)) {
    return block_.add("out.scales", ncclUint32, scaleMatrices(),
                      reference::swizzledBytes(arrivals().capacity, outScaleCount_ * outScaleBytes_) / 4);
  }
  const ncclDataType_t type = options_.scaleCount != 0 ? options_.scaleType
                              : outScaleBytes_ == 1    ? ncclUint8
                                                       : ncclUint32;
  return scalePitch_ == 0 ? block_.add("out.scales", type, outRows_, outScaleCount_)
                          : block_.add("out.scales", type, outScaleCount_ * scaleMatrices(), scalePitch_);
}

reference::Quantizing Dispatch::quantizingOf(int source) const {
  reference::Random random(keyOf(seed_, kGlobalScale, source, 0));
  const float globalScale = random.pick({0.25F, 2688.0F, 700.3F, 33.7F, 1e-3F, 3e37F, 1e-35F});
  return {options_.quantize, options_.scaleFormat, options_.globalScales ? globalScale : 1};
}

void Dispatch::fillArguments() {
  in.flags = options_.flags;
  in.sms = options_.sms;
  in.tokens = tokens_;
  in.deviceTokens = deviceTokens_.address<int32_t>();
  in.ids = ids_.address();
  in.idType = options_.idType;
  in.placement = placement_.address<int32_t>();
  in.weights = weights_.address<float>();
  in.rows = rows_.address();
  in.type = options_.type;
  in.hidden = options_.hidden;
  in.scales = tokens_ == 0 ? nullptr : scales_.address();
  in.scaleType = options_.scaleType;
  in.scaleCount = options_.scaleCount;
  if (options_.scaleStrides != Strides::kDense) {
    const bool padded = options_.scaleStrides == Strides::kPadded;
    in.scaleStrides[0] = padded ? options_.scaleCount + kScalePadding : 1;
    in.scaleStrides[1] = padded ? 1 : tokens_ + kScalePadding;
  }
  in.quantize = options_.quantize;
  in.scaleFormat = options_.scaleFormat;
  in.globalScale = globalScale_.address<float>();

  out.rows = outData_.address();
  out.capacity = arrivals().capacity;
  out.scales = outScales_.address();
  out.scalePitch = scalePitch_;
  out.ids = outIds_.address();
  out.weights = outWeights_.address<float>();
  out.sourceRanks = sourceRanks_.address<int32_t>();
  out.sourceTokens = sourceTokens_.address<int32_t>();
  out.expertCounts = expertCounts_.address<int32_t>();
  out.expertOffsets = expertOffsets_.address<int32_t>();
  out.rankOffsets = rankOffsets_.address<int32_t>();
  out.demand = demand_.address<int64_t>();
  out.expertRows = expertRows_.address();
  out.weightGrads = weightGrads_.address<float>();
  out.expertLoad = expertLoad_.address<int64_t>();
  out.waitNanoseconds = waits_.address<int64_t>();
  out.incomplete = incomplete_.address<int32_t>();
}

void Dispatch::makeRow(int source, int64_t token, void* row) const {
  if (options_.makeRow) return options_.makeRow(source, token, row);
  fillRow(keyOf(seed_, kRows, source, token), options_.extremeValues, options_.type, options_.hidden, row);
}

void Dispatch::makeScales(int source, int64_t token, void* scales) const {
  reference::fillRandom(keyOf(seed_, kScales, source, token), ncclUint8,
                        options_.scaleCount * elementBytes(options_.scaleType), scales);
}

void Dispatch::load(RoutingPtr routing, uint64_t seed) {
  routing_ = std::move(routing);
  seed_ = seed;
  const reference::Batch& batch = routing_->batch(rank_.id);
  REQUIRE(batch.tokens <= tokens_ && (options_.routeOnly || arrivals().bufferRows == outRows_));
  block_.reset();
  for (Buffer* input : {&weights_, &rows_, &expertRows_}) input->fill(Block::kNan);
  deviceTokens_.setInteger(0, batch.tokens);
  globalScale_.setFloat(0, quantizingOf(rank_.id).globalScale);
  setAll(placement_, routing_->shape().placement);
  for (int64_t slot = 0; slot < std::ssize(batch.ids); ++slot) {
    ids_.setInteger(slot, batch.ids[slot]);
    weights_.setFloat(slot, batch.weights[slot]);
  }
  const bool dense = options_.scaleStrides == Strides::kDense;
  for (int64_t token = 0; token < batch.tokens && !options_.routeOnly; ++token) {
    makeRow(rank_.id, token, rows_.image(token));
    makeScales(rank_.id, token, sentScales_.data());
    for (int64_t i = 0; i < options_.scaleCount; ++i) {
      scales_.set(
          dense ? token * options_.scaleCount + i : token * in.scaleStrides[0] + i * in.scaleStrides[1],
          reinterpret_cast<std::byte*>(sentScales_.data()) + i * elementBytes(options_.scaleType));
    }
  }
  for (const reference::Row& row : arrivals().rows) {
    if (!options_.dotProducts || row.source < 0) continue;
    fillRow(keyOf(seed_, kExpertRows, rank_.id, row.index), false, options_.type, options_.hidden,
            expertRows_.image(row.index));
  }
  for (Buffer* total : {&expertLoad_, &waits_}) {
    for (int64_t i = 0; i < total->rows(); ++i) total->setInteger(i, kEarlierTotal);
  }
  block_.upload();
}

void Dispatch::overwriteTokenCount(int32_t count) {
  deviceTokens_.setInteger(0, count);
  block_.upload();
}

void Dispatch::run(epcclPlan_t plan, cudaStream_t stream) {
  if (options_.routeOnly) return rank_.launched(epcclRoute(plan, &in, &out, stream), "epcclRoute");
  rank_.launched(epcclDispatch(plan, &in, &out, stream), "epcclDispatch");
}

void Dispatch::expectCounts() {
  setAll(expertCounts_, arrivals().expertCounts);
  setAll(expertOffsets_, arrivals().expertOffsets);
  setAll(rankOffsets_, arrivals().rankOffsets);
  setAll(expertLoad_, arrivals().expertLoad, kEarlierTotal);
  demand_.setInteger(0, arrivals().demand);
  incomplete_.setInteger(0, 0);
  for (int peer = 0; peer < waits_.rows(); ++peer) {
    waits_.setInteger(peer, kEarlierTotal + std::max<int64_t>(waitedFor(peer), 0));
  }
}

void Dispatch::expectRow(const reference::Row& row) {
  std::byte* expected = outData_.image(row.index);
  if (row.source < 0) {
    std::memset(expected, 0, outData_.rowBytes());
    std::ranges::fill(sentScales_, 0);
  } else if (options_.quantize != epcclQuantizeNone) {
    makeRow(row.source, row.token, sentRow_.data());
    reference::quantizeRow(sentRow_.data(), options_.type, options_.hidden, quantizingOf(row.source),
                           reinterpret_cast<uint8_t*>(expected), sentScales_.data());
  } else {
    makeRow(row.source, row.token, has(EPCCL_SCALE_ROWS) ? sentRow_.data() : expected);
    makeScales(row.source, row.token, sentScales_.data());
    if (has(EPCCL_SCALE_ROWS)) {
      reference::scaleRow(sentRow_.data(), options_.type, options_.hidden, routing_->rowWeight(rank_.id, row),
                          expected);
    }
  }
  expectScales(row);
  sourceRanks_.setInteger(row.index, row.source);
  sourceTokens_.setInteger(row.index, row.token);
}

// Of those in sentScales_.
void Dispatch::expectScales(const reference::Row& row) {
  const auto* sent = reinterpret_cast<const std::byte*>(sentScales_.data());
  const int64_t expert = row.index / arrivals().capacity;  // 0 unless masked
  const int64_t inner = row.index % arrivals().capacity;
  if (has(EPCCL_SWIZZLE_SCALES)) {
    const int64_t bytes = outScaleCount_ * outScaleBytes_;
    for (int64_t i = 0; i < bytes || i % 4 != 0; ++i)
      outScales_.image(expert)[reference::swizzledOffset(inner, i, bytes)] =
          i < bytes ? sent[i] : std::byte{0};
    return;
  }
  for (int64_t i = 0; i < outScaleCount_; ++i) {
    outScales_.set(scalePitch_ == 0 ? row.index * outScaleCount_ + i
                                    : (expert * outScaleCount_ + i) * scalePitch_ + inner,
                   sent + i * outScaleBytes_);
  }
}

// Follows expectRow(), which leaves the unscaled row in sentRow_.
void Dispatch::expectSlots(const reference::Row& row) {
  reference::DotProduct dot{};
  if (options_.dotProducts && row.source >= 0) {
    dot =
        reference::dotProduct(sentRow_.data(), expertRows_.image(row.index), options_.type, options_.hidden);
  }
  for (int64_t column = 0; column < slots_; ++column) {
    const int64_t index = row.index * slots_ + column;
    const int64_t slot = slots_ == 1 ? row.slot : column;
    const bool local = row.source >= 0 && routing_->targets(row.source, row.token)[slot].rank == rank_.id;
    outIds_.setInteger(index, local ? routing_->targets(row.source, row.token)[slot].localExpert : -1);
    outWeights_.setFloat(index, local ? routing_->weights(row.source, row.token)[slot] : 0);
    if (!options_.dotProducts) continue;
    const auto found = weightGrads_.foundAt<float>(index);
    const float nearest =
        std::abs(found - dot.value) <= dot.tolerance ? found : static_cast<float>(dot.value);
    weightGrads_.setFloat(index, local ? nearest : 0);
  }
}

void Dispatch::check() {
  block_.download();
  expectCounts();
  if (!options_.routeOnly) {
    if (routing_->shape().layout != epcclMasked) outIds_.fill(0xff);
    for (const reference::Row& row : arrivals().rows) {
      expectRow(row);
      expectSlots(row);
    }
  }
  block_.verify(options_.routeOnly ? "epcclRoute" : "epcclDispatch");
}

void Dispatch::checkHostCounts(epcclPlan_t plan) const {
  int64_t demand = -1;
  int64_t recvTokens = -1;
  std::vector<int32_t> expertCounts(routing_->shape().localExperts, -1);
  REQUIRE_OK(epcclPlanWaitCounts(plan, &demand, &recvTokens, expertCounts.data()));
  REQUIRE_EQ(demand, arrivals().demand);
  REQUIRE_EQ(recvTokens, arrivals().rankOffsets.back());
  REQUIRE(expertCounts == arrivals().expertLoad);
}

bool Dispatch::flaggedIncomplete() {
  block_.download();
  return incomplete_.foundAt<int32_t>(0) == 1;
}

}  // namespace epccl::test
