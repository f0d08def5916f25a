#include <bitset>

#include "protocol/formats.h"
#include "protocol/output_layout.h"
#include "python/calls.h"

namespace epccl::python {
namespace {

constexpr int64_t kAny = Dims::kAny;
constexpr int kMaxAlignment = 1 << 16;
constexpr int64_t kScalePitch = 4;  // elements; what a TMA descriptor needs

// In the order of the C API's enums.
constexpr std::string_view kLayouts[] = {"rank", "expert", "masked"};
constexpr std::string_view kScaleFormats[] = {"float32", "power_of_two", "ue8m0"};

// The tensors of a Dispatched. All but the first two can be left out.
enum Field : uint8_t {
  kRows,
  kScales,
  kIds,
  kWeights,
  kCounts,
  kOffsets,
  kDemand,
  kRankOffsets,
  kSources,
  kFields
};
constexpr std::string_view kFieldNames[kFields] = {"rows",    "scales", "ids",          "weights", "counts",
                                                   "offsets", "demand", "rank_offsets", "sources"};

struct Routes {
  Routes(const Comm& comm, const TensorReader& read, nb::handle tuple);

  // The part of a call that routes.
  [[nodiscard]] epcclDispatchIn_t inputs(Transfer& transfer) const {
    transfer.keep(ids, placement, deviceTokens);
    epcclDispatchIn_t in = EPCCL_DISPATCH_IN_INITIALIZER;
    in.tokens = sizes.tokens;
    in.ids = ids.data;
    in.idType = ids.type();
    in.placement = placement.as<int32_t>();
    in.deviceTokens = deviceTokens.as<int32_t>();
    return in;
  }

  Tensor ids;
  Tensor placement;
  Tensor deviceTokens;
  nb::handle layoutName;
  Sizes sizes;
};

Routes::Routes(const Comm& comm, const TensorReader& read, nb::handle tuple) {
  const int ranks = comm.info().nranks;
  epcclShape_t& shape = sizes.shape;
  Items items(tuple);
  ids = readIds(read, items.next());
  sizes.idType = ids.dtype;
  shape.maxTokens = sizes.tokens = ids.shape[0];
  shape.topk = static_cast<int>(ids.shape[1]);
  shape.experts = static_cast<int>(readCount(items.next(), 1, EPCCL_MAX_EXPERTS));
  layoutName = items.next();
  shape.layout = static_cast<epcclLayout_t>(readChoice(layoutName, kLayouts));
  shape.alignment = static_cast<int>(readCount(items.next(), 1, kMaxAlignment));
  const nb::handle maxTokens = items.next();
  const nb::handle capacity = items.next();
  placement = read.dense(items.next(), {shape.experts}, dtypes().int32);
  shape.localExperts = ceilDiv(shape.experts, ranks);
  if (const nb::handle local = items.next(); !local.is_none()) {
    shape.localExperts =
        static_cast<int>(readCount(local, shape.localExperts, EPCCL_MAX_EXPERT_PLACES / ranks));
  }
  shape.direct = readFlag(items.next()) ? 1 : 0;
  deviceTokens = read.dense(items.next(), {}, dtypes().int32);

  sizes.fixed = !maxTokens.is_none();
  require(sizes.fixed || capacity.is_none());
  if (!sizes.fixed) return;
  shape.maxTokens = readCount(maxTokens, sizes.tokens);
  sizes.pairs = ranks * shape.maxTokens;
  sizes.capacity = capacity.is_none() ? worstCapacityOf(shape.layout, sizes.pairs, shape.topk,
                                                        shape.localExperts, shape.alignment)
                                      : readCount(capacity);
}

struct Payload {
  Payload(const Comm& comm, const TensorReader& read, const Sizes& sizes, nb::handle tuple);

  [[nodiscard]] QuantFormat format() const { return quantFormat(quantize, scaleFormat); }
  [[nodiscard]] nb::handle madeScaleType() const;

  Tensor x;
  Tensor weights;
  Tensor scales;
  Dims scaleStrides;
  epcclQuantize_t quantize;
  epcclScaleFormat_t scaleFormat;
  Tensor globalScale;
  bool columnMajor;
  bool zeroUnused;
  unsigned flags = 0;
  std::bitset<kFields> wanted;
  std::optional<Counters> counters;
  nb::handle out;
  nb::handle stream;
  int sms;
};

Payload::Payload(const Comm& comm, const TensorReader& read, const Sizes& sizes, nb::handle tuple) {
  Items items(tuple);
  x = read.dense(items.next(), {sizes.tokens, kAny});
  require(static_cast<bool>(x));
  weights = read.dense(items.next(), {sizes.tokens, sizes.shape.topk}, dtypes().float32);
  if (weights) flags |= EPCCL_WEIGHTED;
  scales = read.strided(items.next(), {sizes.tokens, kAny});
  if (scales) {
    scaleStrides = scales.strides();  // to the library, two of 0 mean dense
    require(scales.elementBytes() <= 4 &&
            (scaleStrides[0] + scaleStrides[1] != 0 || scales.shape.product() <= 1));
  }
  quantize = readQuantize(items.next());
  require(quantize == epcclQuantizeNone ||
          (!scales && (x.type() == ncclBfloat16 || x.type() == ncclFloat16)));
  scaleFormat = static_cast<epcclScaleFormat_t>(readChoice(items.next(), kScaleFormats));
  columnMajor = readFlag(items.next());
  if (readFlag(items.next())) flags |= EPCCL_DROP_OVERFLOW;
  zeroUnused = readFlag(items.next());
  const nb::handle outputs = items.next();
  require(PyTuple_Check(outputs.ptr()));
  for (const nb::handle name : nb::borrow<nb::tuple>(outputs)) {
    wanted.set(kIds + readChoice(name, std::span(kFieldNames).subspan(kIds)));
  }
  wanted[kRows] = true;
  wanted[kScales] = scales || quantize != epcclQuantizeNone;
  wanted[kWeights] = wanted[kWeights] && weights;
  counters.emplace(read, items.next(), comm.info().nranks, sizes.shape.localExperts);
  out = items.next();
  require(out.is_none() || sizes.fixed);
  if (readFlag(items.next())) flags |= EPCCL_SPLIT;
  require((flags & EPCCL_SPLIT) == 0 || sizes.fixed);
  stream = items.next();
  sms = static_cast<int>(readCount(items.next()));
  globalScale = read.dense(items.next(), {}, dtypes().float32);
  require(!globalScale || (quantize == epcclQuantizeNvfp4 && scaleFormat == epcclScaleFloat32));
  if (readFlag(items.next())) {
    flags |= EPCCL_SWIZZLE_SCALES;
    require(!columnMajor && (scales ? scales.elementBytes() == 1 : format().scaleBytes == 1));
  }
}

nb::handle Payload::madeScaleType() const {
  if (scaleFormat == epcclScalePackedUe8m0) return dtypes().int32;
  if (format().scaleBytes != 1) return dtypes().float32;
  return quantize == epcclQuantizeNvfp4 && scaleFormat == epcclScaleFloat32 ? dtypes().float8
                                                                            : dtypes().exponent;
}

// Takes each output from the caller's `out`, or else allocates it.
class Outputs {
 public:
  Outputs(Comm& comm, const TensorReader& read, Transfer& transfer, const Payload& payload)
      : comm_(comm), read_(read), transfer_(transfer), payload_(payload) {}

  // `unused` is the value of what the library leaves unwritten, if the caller wants one.
  template <class T = void>
  T* add(Field field, const Dims& shape, nb::handle dtype, std::optional<int> unused = std::nullopt) {
    if (!payload_.wanted[field]) return nullptr;
    Tensor tensor = read_.dense(given(field), shape, dtype);
    transfer_.keep(tensor);
    if (!tensor && field <= kScales) tensor = transfer_.emptyIn(comm_.pool(), shape, dtype);
    return static_cast<T*>(note(field, tensor ? tensor : transfer_.empty(shape, dtype), unused));
  }

  void* addColumnMajorScales(const Dims& shape, int64_t pitch, nb::handle dtype) {
    Tensor tensor = read_.strided(given(kScales), shape, dtype);
    require(!tensor || tensor.strides().matches(columnMajorStrides(shape, pitch)));
    transfer_.keep(tensor);
    return note(kScales, tensor ? tensor : transfer_.emptyColumnMajor(shape, pitch, dtype), 0);
  }

  [[nodiscard]] nb::tuple tuple() const {
    return std::apply(
        [](const auto&... tensors) { return nb::make_tuple((tensors ? tensors : nb::none())...); }, tensors_);
  }

 private:
  [[nodiscard]] nb::handle given(Field field) const {
    if (payload_.out.is_none()) return payload_.out;
    require(PyTuple_Check(payload_.out.ptr()) && PyTuple_GET_SIZE(payload_.out.ptr()) == kFields);
    return PyTuple_GET_ITEM(payload_.out.ptr(), field);
  }

  void* note(Field field, const Tensor& tensor, std::optional<int> unused) {
    if (unused && payload_.zeroUnused) Transfer::fill(tensor, *unused);
    tensors_[field] = tensor.object;
    return tensor.data;
  }

  Comm& comm_;
  const TensorReader& read_;
  Transfer& transfer_;
  const Payload& payload_;
  std::array<nb::handle, kFields> tensors_;  // which the transfer keeps
};

// One dispatch, from its payload to its launch.
class Dispatch {
 public:
  Dispatch(Routing& routing, const TensorReader& read, Transfer& transfer, const Payload& payload,
           const epcclDispatchIn_t& routes)
      : routing_(routing),
        transfer_(transfer),
        payload_(payload),
        outputs_(routing.comm(), read, transfer, payload),
        in_(routes) {
    const Counters& counters = *payload.counters;
    transfer.keep(payload.x, payload.weights, payload.scales, payload.globalScale, counters.expertLoad,
                  counters.waitNanoseconds, counters.incomplete);
    in_.flags |= payload.flags;
    in_.sms = payload.sms;
    in_.weights = payload.weights.as<float>();
    out_.capacity = routing.sizes().capacity;
    out_.expertLoad = counters.expertLoad.as<int64_t>();
    out_.waitNanoseconds = counters.waitNanoseconds.as<int64_t>();
    out_.incomplete = counters.incomplete.as<int32_t>();
    addRows();
    addScales();
    addDescriptions();
  }

  // Multiplies rows by their weights. Gives each slot's dot product with `expertRows`, if those are given.
  Tensor scaleRows(const Tensor& expertRows) {
    in_.flags |= EPCCL_SCALE_ROWS;
    if (!expertRows) return {};
    transfer_.keep(expertRows);
    const Tensor grads = transfer_.empty(routing_.sizes().slotShape(), dtypes().float32);
    if (payload_.zeroUnused) Transfer::fill(grads, 0);
    out_.expertRows = expertRows.data;
    out_.weightGrads = grads.as<float>();
    return grads;
  }

  nb::tuple run() {
    routing_.launch(epcclDispatch, in_, out_, transfer_);
    return outputs_.tuple();
  }

 private:
  void addRows() {
    const Tensor& x = payload_.x;
    in_.rows = x.data;
    in_.type = x.type();
    in_.hidden = x.shape[1] * (in_.type == ncclUint8 ? x.elementBytes() : 1);
    const QuantFormat format = payload_.format();
    const nb::handle codes = format.elementBits == 8 ? dtypes().float8 : dtypes().uint8;
    const int64_t width = format.quantizes() ? format.bytesOf(x.shape[1]) : x.shape[1];
    out_.rows = outputs_.add(kRows, routing_.sizes().rowShape().append(width),
                             format.quantizes() ? codes : x.dtype, 0);
  }

  void addScales() {
    if (const Tensor& scales = payload_.scales) {
      const int bytes = scales.elementBytes();
      in_.scales = scales.data;
      in_.scaleType = bytes == 1 ? ncclUint8 : bytes == 2 ? ncclFloat16 : ncclFloat32;
      in_.scaleCount = scales.shape[1];
      in_.scaleStrides[0] = payload_.scaleStrides[0];
      in_.scaleStrides[1] = payload_.scaleStrides[1];
      receiveScales(scales.shape[1], scales.dtype);
    } else if (payload_.quantize != epcclQuantizeNone) {
      in_.quantize = payload_.quantize;
      in_.scaleFormat = payload_.scaleFormat;
      in_.globalScale = payload_.globalScale.as<float>();
      receiveScales(payload_.format().scaleCount(in_.hidden), payload_.madeScaleType());
    }
  }

  void receiveScales(int64_t count, nb::handle dtype) {
    Dims shape = routing_.sizes().rowShape().append(count);
    if ((payload_.flags & EPCCL_SWIZZLE_SCALES) != 0) {
      shape[shape.size() - 2] = roundUp<int64_t>(out_.capacity, kSwizzleRows);
      shape[shape.size() - 1] = roundUp(count, int64_t{kScaleWordBytes});
    }
    if (payload_.columnMajor) {
      out_.scalePitch = roundUp(out_.capacity, kScalePitch);
      out_.scales = outputs_.addColumnMajorScales(shape, out_.scalePitch, dtype);
    } else {
      out_.scales = outputs_.add(kScales, shape, dtype, 0);
    }
  }

  void addDescriptions() {
    const Sizes& sizes = routing_.sizes();
    const int local = sizes.shape.localExperts;
    const Dtypes& types = dtypes();
    out_.ids = outputs_.add(kIds, sizes.slotShape(), sizes.idType, -1);
    out_.weights = outputs_.add<float>(kWeights, sizes.slotShape(), types.float32, 0);
    out_.expertCounts = outputs_.add<int32_t>(kCounts, {local}, types.int32);
    out_.expertOffsets = outputs_.add<int32_t>(kOffsets, {local + 1}, types.int32);
    out_.demand = outputs_.add<int64_t>(kDemand, {}, types.int64);
    out_.rankOffsets = outputs_.add<int32_t>(kRankOffsets, {routing_.comm().info().nranks + 1}, types.int32);
    out_.sourceRanks = outputs_.add<int32_t>(kSources, sizes.rowShape().prepend(2), types.int32, -1);
    if (out_.sourceRanks != nullptr) out_.sourceTokens = out_.sourceRanks + sizes.rowShape().product();
  }

  Routing& routing_;
  Transfer& transfer_;
  const Payload& payload_;
  Outputs outputs_;
  epcclDispatchIn_t in_;
  epcclDispatchOut_t out_ = EPCCL_DISPATCH_OUT_INITIALIZER;
};

epcclDispatchIn_t reusing(const Sizes& sizes) {
  epcclDispatchIn_t in = EPCCL_DISPATCH_IN_INITIALIZER;
  in.flags = EPCCL_REUSE_ROUTING;
  in.tokens = sizes.tokens;
  in.idType = sizes.idType.is(dtypes().int64) ? ncclInt64 : ncclInt32;
  return in;
}

void route(Routing& routing, const epcclDispatchIn_t& in, Transfer& transfer) {
  cudaStream_t stream = transfer.begin();
  routing.comm().run([&] { return epcclRoute(routing.handle(), &in, nullptr, stream); });
}

// Waits for what the routes of all ranks bring to this one, and gives each expert's slots. A plan's size
// depends on the answer, so this one is thrown away, and the dispatch routes again.
nb::object fitToCounts(Sizes& sizes, nb::handle comm, const Routes& routes, int sms, Transfer& transfer) {
  if (transfer.isCapturing()) {
    throw Error("a dispatch that waits for its counts cannot be captured; fix its capacity");
  }
  Routing routing(comm, routes.sizes, transfer);
  epcclDispatchIn_t in = routes.inputs(transfer);
  in.flags = EPCCL_HOST_COUNTS;
  in.sms = sms;
  try {
    route(routing, in, transfer);
  } catch (const DataError&) {  // NOLINT(bugprone-empty-catch)
    // The CPU engine reports a bad id here. Peers wait for the dispatch, which will report it again.
  }
  std::vector<int32_t> counts(routes.sizes.shape.localExperts);
  routing.comm().run(
      [&] { return epcclPlanWaitCounts(routing.handle(), &sizes.capacity, &sizes.pairs, counts.data()); },
      true);
  nb::list list;
  for (const int32_t count : counts) list.append(count);
  return list;
}

}  // namespace

nb::object dispatch(nb::handle comm, nb::handle routesTuple, nb::handle payloadTuple, bool refuseGrad) {
  const Comm& native = *nb::cast<Comm*>(comm);
  const TensorReader read(native.device(), refuseGrad);
  const Routes routes(native, read, routesTuple);
  const Payload payload(native, read, routes.sizes, payloadTuple);
  Transfer transfer(native.device(), payload.stream);

  Sizes sizes = routes.sizes;
  const nb::object hostCounts =
      sizes.fixed ? nb::none() : fitToCounts(sizes, comm, routes, payload.sms, transfer);
  Routing routing(comm, sizes, transfer);
  const nb::tuple tensors = Dispatch(routing, read, transfer, payload, routes.inputs(transfer)).run();
  const epcclShape_t& shape = sizes.shape;
  return nb::make_tuple(tensors, hostCounts, std::move(routing),
                        nb::make_tuple(routes.layoutName, shape.experts, shape.localExperts, shape.topk,
                                       sizes.tokens, sizes.pairs, sizes.capacity, sizes.idType, sizes.fixed));
}

nb::object redispatch(Routing& routing, nb::handle payloadTuple, bool refuseGrad) {
  const Comm& comm = routing.comm();
  const TensorReader read(comm.device(), refuseGrad);
  Sizes known = routing.sizes();
  known.fixed = true;
  const Payload payload(comm, read, known, payloadTuple);
  Transfer transfer(comm.device(), payload.stream);
  return Dispatch(routing, read, transfer, payload, reusing(known)).run();
}

nb::object spreadGradient(Routing& routing, nb::handle payloadTuple, nb::handle expertRows) {
  const Comm& comm = routing.comm();
  const Sizes& sizes = routing.sizes();
  const TensorReader read(comm.device(), false);
  const Payload payload(comm, read, sizes, payloadTuple);
  const Tensor rows = read.dense(expertRows, sizes.rowShape().append(payload.x.shape[1]), payload.x.dtype);
  Transfer transfer(comm.device(), payload.stream);
  Dispatch call(routing, read, transfer, payload, reusing(sizes));
  const Tensor grads = payload.weights ? call.scaleRows(rows) : Tensor{};
  const nb::tuple tensors = call.run();
  return nb::make_tuple(tensors[kRows + 0], grads ? grads.object : nb::none());
}

// Routing nothing waits for every rank's counts.
void barrier(nb::handle comm) {
  Comm& native = *nb::cast<Comm*>(comm);
  Sizes sizes;
  sizes.shape.experts = native.info().nranks;
  sizes.shape.topk = sizes.shape.localExperts = 1;
  sizes.shape.direct = 1;
  Transfer transfer(native.device(), nb::none());
  Routing routing(comm, sizes, transfer);
  epcclDispatchIn_t in = EPCCL_DISPATCH_IN_INITIALIZER;
  in.sms = 1;
  route(routing, in, transfer);
  native.checkAsync();
}

}  // namespace epccl::python
