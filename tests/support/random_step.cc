#include "support/random_step.h"

#include <algorithm>
#include <numeric>

#include "support/all_to_all.h"

namespace epccl::test {
namespace {

using reference::Random;

ncclDataType_t summableType(Random& random) {
  return random.pick({ncclBfloat16, ncclBfloat16, ncclFloat16, ncclFloat32});
}

int64_t hiddenSize(Random& random) {
  if (random.chance(0.25)) return random.between(0, random.pick({9, 300, 9000}));
  return random.pick({8, 64, 128, 512, 1024, 2880, 3584, 7168, 8192, 8200, 20480});
}

reference::Shape drawShape(Random& random, int ranks) {
  reference::Shape shape{.ranks = ranks};
  shape.experts = static_cast<int>(random.between(1, random.pick({8, 40, 40, 300, EPCCL_MAX_EXPERTS})));
  shape.topk = random.pick({1, 2, 2, 3, 4, 6, 8, 8, 10, 16, 32, 33, 64});
  shape.layout = random.pick({epcclRankMajor, epcclExpertMajor, epcclMasked});
  if (shape.layout == epcclMasked) shape.experts = std::min(shape.experts, 24 * ranks);
  if (shape.layout == epcclExpertMajor && shape.experts <= 40)
    shape.alignment = random.pick({1, 2, 3, 8, 32});
  shape.localExperts = (shape.experts + ranks - 1) / ranks + random.pick({0, 0, 0, 3});
  if (random.chance(0.3)) {
    shape.placement.resize(static_cast<size_t>(ranks) * shape.localExperts);
    std::iota(shape.placement.begin(), shape.placement.end(), 0);
    for (int64_t i = std::ssize(shape.placement) - 1; i > 0; --i)
      std::swap(shape.placement[i], shape.placement[random.between(0, i)]);
    shape.placement.resize(shape.experts);
  }
  return shape;
}

std::vector<reference::Batch> drawBatches(Random& random, const reference::Shape& shape, int64_t hidden,
                                          int64_t budget, int64_t largest) {
  const int64_t affordable = budget / (int64_t{shape.ranks} * shape.topk * std::max<int64_t>(hidden, 32));
  const int64_t most =
      std::clamp<int64_t>(affordable, 1, std::min<int64_t>(largest, random.pick({1, 5, 70, 3000, 3000})));
  const auto distribution = static_cast<reference::Distribution>(random.between(0, 2));
  const double unrouted = random.pick({0.0, 0.0, 0.1, 0.8});
  const double repeated = random.pick({0.0, 0.0, 0.3});
  std::vector<reference::Batch> batches;
  for (int rank = 0; rank < shape.ranks; ++rank) {
    const int64_t tokens =
        random.pick({int64_t{0}, most, most, random.between(0, most), random.between(0, most)});
    auto& batch = batches.emplace_back(
        reference::makeBatch(random.next(), rank, tokens, shape.experts, shape.topk, distribution));
    for (size_t slot = 0; slot < batch.ids.size(); ++slot) {
      if (slot != 0 && random.chance(repeated)) batch.ids[slot] = batch.ids[slot - 1];
      if (random.chance(unrouted)) batch.ids[slot] = -1;
      if (random.chance(0.1)) batch.weights[slot] *= random.pick({-1.0F, 0.0F, 3.0F});
    }
  }
  return batches;
}

// Too small, exact or too large, on each rank by itself. The outputs stay within the budget.
std::vector<int64_t> drawCapacities(Random& random, const reference::Routing& unbounded, int64_t hidden,
                                    int64_t budget) {
  const int64_t buffers = unbounded.shape().layout == epcclMasked ? unbounded.shape().localExperts : 1;
  const int64_t affordable = std::max<int64_t>(budget / (buffers * std::max<int64_t>(hidden, 32)), 1);
  std::vector<int64_t> capacities;
  for (int rank = 0; rank < unbounded.shape().ranks; ++rank) {
    const int64_t demand = unbounded.arrivals(rank).demand;
    const int64_t capacity =
        random.chance(0.15) ? random.between(0, demand) : demand + random.pick({0, 0, 1, 5});
    capacities.push_back(std::min(capacity, affordable));
  }
  return capacities;
}

DispatchOptions drawDispatch(Random& random) {
  DispatchOptions options{.hidden = hiddenSize(random), .extremeValues = random.chance(0.3)};
  if (random.chance(0.6)) options.flags |= EPCCL_WEIGHTED;
  if (random.chance(0.2)) options.flags |= EPCCL_SPLIT;
  switch (random.pick({0, 1, 1, 1, 2, 3, 3})) {
    case 0:
      options.type = random.pick({ncclUint8, ncclBfloat16, ncclFloat32, ncclInt64});
      options.scaleType = random.pick({ncclUint8, ncclFloat16, ncclFloat32, ncclInt32});
      options.scaleCount = random.pick({1, 3, 14, 56, 224, 1100});
      break;
    case 1:
      options.type = random.pick({ncclBfloat16, ncclFloat16});
      options.quantize =
          random.pick({epcclQuantizeFp8Per128, epcclQuantizeFp8Per128, epcclQuantizeFp8PerToken,
                       epcclQuantizeMxfp8, epcclQuantizeNvfp4, epcclQuantizeNvfp4});
      options.globalScales = options.quantize == epcclQuantizeNvfp4 && random.chance(0.7);
      options.scaleFormat = random.pick({epcclScaleFloat32, epcclScalePowerOfTwo, epcclScalePackedUe8m0});
      options.hidden = std::max<int64_t>(options.hidden, 1);
      break;
    case 2:
      options.type = summableType(random);
      options.flags |= EPCCL_WEIGHTED | EPCCL_SCALE_ROWS;
      break;
    default: options.type = random.pick({ncclBfloat16, ncclBfloat16, ncclUint8, ncclFloat32});
  }
  return options;
}

CombineOptions drawCombine(Random& random, const DispatchOptions& dispatch) {
  CombineOptions options{.type = summableType(random), .extremeValues = random.chance(0.3)};
  options.hidden = random.chance(0.7) ? dispatch.hidden : hiddenSize(random);
  if ((dispatch.flags & EPCCL_WEIGHTED) != 0 && random.chance(0.7)) options.flags |= EPCCL_WEIGHTED;
  if (random.chance(0.25)) options.flags |= EPCCL_WEIGHT_GRADS;
  if (random.chance(0.2)) options.flags |= EPCCL_SPLIT;
  if (options.type != ncclFloat32 && random.chance(0.25)) options.quantize = epcclQuantizeFp8Per128;
  return options;
}

bool hasByteScales(const DispatchOptions& options) {
  if (options.scaleCount != 0) return options.scaleType == ncclUint8 || options.scaleType == ncclInt32;
  return options.quantize == epcclQuantizeMxfp8 || options.quantize == epcclQuantizeNvfp4 ||
         options.scaleFormat == epcclScalePackedUe8m0;
}

// Each masked expert's swizzled scales take at least 128 rows.
bool affordsSwizzle(const reference::Shape& shape, const DispatchOptions& options) {
  const int64_t rowBytes = std::max(4 * options.scaleCount, options.hidden / 16);
  return shape.layout != epcclMasked || shape.localExperts * rowBytes <= 16384;
}

// What ranks need not agree on.
void drawOwnChoices(Random& random, const Rank& rank, int64_t tokens, DispatchOptions& dispatch,
                    CombineOptions& combine) {
  const auto sms = [&] { return std::min(random.pick({0, 0, 1, 2, 3, 7}), rank.config.sms); };
  const auto misalignment = [&] { return random.pick({0, 0, 0, 0, 1, 2, 4, 8}); };
  if (random.chance(0.5)) dispatch.flags |= EPCCL_DROP_OVERFLOW;
  if (random.chance(0.3)) dispatch.flags |= EPCCL_HOST_COUNTS;
  dispatch.sms = sms();
  dispatch.idType = random.pick({ncclInt32, ncclInt64});
  if (random.chance(0.3)) dispatch.tokenRoom = tokens + random.between(0, 11);
  dispatch.scaleStrides = random.pick({Strides::kDense, Strides::kPadded, Strides::kColumnMajor});
  dispatch.columnMajorScales = random.chance(0.5);
  dispatch.dotProducts =
      (dispatch.flags & EPCCL_SCALE_ROWS) != 0 && !dispatch.extremeValues && random.chance(0.8);
  if (random.chance(0.3)) dispatch.omitted = random.next();
  dispatch.misalignment = misalignment();

  combine.sms = sms();
  combine.tokenRoom = tokens + random.pick({0, 0, 3});
  for (bool& bias : combine.biases) bias = random.chance(0.2);
  combine.omitOptionalOutputs = random.chance(0.2);
  combine.misalignment = misalignment();
}

void keepToDecode(Random& random, reference::Shape& shape, DispatchOptions& dispatch,
                  CombineOptions& combine) {
  shape.topk = std::min(shape.topk, 32);
  dispatch.flags &= ~EPCCL_SCALE_ROWS;
  combine.flags &= ~EPCCL_WEIGHT_GRADS;
  for (int64_t* hidden : {&dispatch.hidden, &combine.hidden})
    *hidden = random.chance(0.5) ? 16 * random.between(1, 120) : *hidden / 16 * 16 + 16;
  if (dispatch.quantize == epcclQuantizeNvfp4) dispatch.hidden += dispatch.hidden % 32;
}

// Waiting times take a slower way through the headers, so most of these calls ask for none.
void keepOwnChoicesToDecode(Random& random, DispatchOptions& dispatch, CombineOptions& combine) {
  dispatch.misalignment = combine.misalignment = 0;
  combine.biases[0] = combine.biases[1] = false;
  if (random.chance(0.1)) return;
  dispatch.omitted |= kOmitWaits;
  combine.omitOptionalOutputs = true;
}

}  // namespace

std::string describe(const reference::Routing& routing, int rank, const DispatchOptions& d,
                     const CombineOptions& c) {
  const reference::Shape& shape = routing.shape();
  std::string tokens;
  for (int peer = 0; peer < shape.ranks; ++peer) tokens += join({" ", routing.batch(peer).tokens});
  return join({"\n  ", nameOf(shape.layout), ", E ", shape.experts, ", L ", shape.localExperts, ", K ",
               shape.topk, ", alignment ", shape.alignment,
               shape.placement.empty() ? "" : ", placed by table", ", tokens", tokens, ", demand ",
               routing.arrivals(rank).demand, ", capacity ", routing.arrivals(rank).capacity}) +
         join({"\n  dispatch: flags ",
               d.flags,
               ", type ",
               int{d.type},
               ", H ",
               d.hidden,
               ", sms ",
               d.sms,
               ", id type ",
               int{d.idType},
               ", token room ",
               d.tokenRoom,
               ", misaligned ",
               d.misalignment,
               ", extreme ",
               d.extremeValues,
               ", dots ",
               d.dotProducts,
               ", omitted ",
               d.omitted & 0x7ffU}) +
         join({"\n  scales: ", d.scaleCount, " of type ", int{d.scaleType}, ", strides ",
               static_cast<int>(d.scaleStrides), ", quantize ", int{d.quantize}, ", format ",
               int{d.scaleFormat}, ", global ", d.globalScales, ", column-major ", d.columnMajorScales,
               ", registered ", !d.place.empty()}) +
         join({"\n  combine: flags ",
               c.flags,
               ", type ",
               int{c.type},
               ", H ",
               c.hidden,
               ", sms ",
               c.sms,
               ", biases ",
               c.biases[0],
               c.biases[1],
               ", misaligned ",
               c.misalignment,
               ", extreme ",
               c.extremeValues,
               ", shared memory ",
               c.rowsAt != nullptr,
               ", quantize ",
               int{c.quantize},
               ", counter rows ",
               c.counterRows.value_or(-1)});
}

RandomStep drawStep(const Rank& rank, uint64_t seed, int64_t budget, std::span<std::byte> registered,
                    StepKind kind) {
  const bool decodes = kind == StepKind::kDecode;
  Random agreed(seed);
  reference::Shape shape = drawShape(agreed, rank.ranks);
  DispatchOptions dispatch = drawDispatch(agreed);
  CombineOptions combine = drawCombine(agreed, dispatch);
  const bool isZeroCopy = kind == StepKind::kZeroCopy;
  if (decodes || isZeroCopy) keepToDecode(agreed, shape, dispatch, combine);
  if (isZeroCopy) dispatch.flags &= ~EPCCL_SPLIT;
  if (decodes && agreed.chance(0.2)) combine.flags |= EPCCL_SPLIT;
  const int64_t hidden = std::max({dispatch.hidden, combine.hidden, dispatch.scaleCount});
  const auto batches = drawBatches(agreed, shape, hidden, budget, decodes ? 24 : INT32_MAX);
  const RoutingPtr unbounded = makeRouting(shape, batches);
  const RoutingPtr routing = makeRouting(shape, batches, drawCapacities(agreed, *unbounded, hidden, budget));
  const reference::Arrivals& arrivals = routing->arrivals(rank.id);
  const bool routeFirst = agreed.chance(0.25);

  int64_t maxTokens = 0;
  if (agreed.chance(decodes ? 0.5 : 0.2)) {
    combine.flags = (combine.flags & ~EPCCL_WEIGHTED) | EPCCL_TOKEN_WEIGHTS;
    maxTokens = std::ranges::max(batches, {}, &reference::Batch::tokens).tokens + 11 +
                agreed.pick({0, 0, EPCCL_MAX_EXPERT_PLACES / shape.topk});
  }

  Random own(reference::mix({seed, static_cast<uint64_t>(rank.id)}));
  drawOwnChoices(own, rank, batches[rank.id].tokens, dispatch, combine);
  if (decodes) keepOwnChoicesToDecode(own, dispatch, combine);
  if (hasByteScales(dispatch) && affordsSwizzle(shape, dispatch) && own.chance(isZeroCopy ? 0.1 : 0.35))
    dispatch.flags |= EPCCL_SWIZZLE_SCALES;
  // In a step that has counters, most ranks do.
  if (agreed.chance(isZeroCopy ? 0.1 : 0.25) && own.chance(0.85))
    combine.counterRows =
        shape.layout != epcclRankMajor && own.chance(0.5) ? 0 : own.pick({1, 3, 64, INT32_MAX});
  const size_t half = registered.size() / 2;
  if (own.chance(isZeroCopy ? 0.9 : 0.5) &&
      arrivals.bufferRows * combine.hidden * 4 < static_cast<int64_t>(half) - 16) {
    combine.rowsAt = registered.data() + own.pick({0, 0, 16, decodes || isZeroCopy ? 32 : 4});
  }
  if (own.chance(isZeroCopy ? 0.85 : 0.5)) dispatch.place = registered.subspan(half);
  if (isZeroCopy) {
    dispatch.misalignment = combine.misalignment = 0;
    combine.biases[0] = combine.biases[1] = false;
    if (combine.sms == 0) combine.sms = std::min(4, rank.config.sms);
    if (dispatch.sms == 0) dispatch.sms = std::min(4, rank.config.sms);
    dispatch.columnMajorScales &= own.chance(0.2);
  }
  const DispatchOptions routeOptions{
      .routeOnly = true, .sms = dispatch.sms, .idType = dispatch.idType, .tokenRoom = dispatch.tokenRoom};
  if (routeFirst) dispatch.flags |= EPCCL_REUSE_ROUTING;
  return {planShape(*routing, rank.id, std::max(maxTokens, dispatch.tokenRoom)),
          unbounded,
          routing,
          routeFirst,
          routeOptions,
          dispatch,
          combine};
}

void runRandomAllToAll(Rank& rank, uint64_t seed, int64_t budget) {
  Random random(seed);
  const ncclDataType_t type = random.pick({ncclUint8, ncclBfloat16, ncclFloat32, ncclInt64});
  const int64_t most = random.pick({int64_t{2}, int64_t{100}, budget / 16 / rank.ranks});
  rank.note(join(
      {"EPCCL_TEST_SEED=", seed, ", all-to-all of type ", int{type}, " and at most ", most, " elements"}));
  const auto counts = [&](int from, int to) {
    Random ofPair(reference::mix({seed, static_cast<uint64_t>(from), static_cast<uint64_t>(to)}));
    return ofPair.pick({int64_t{0}, most, ofPair.between(0, most)});
  };
  AllToAll exchange(rank, counts, {.type = type, .misalignment = random.pick({0, rank.id})}, seed);
  exchange.run();
  rank.wait();
  exchange.check();
}

}  // namespace epccl::test
