#include "protocol/portable.h"
#include "python/calls.h"

namespace epccl::python {
namespace {

Tensor readRowCounters(const TensorReader& read, Items& items, const Sizes& sizes, epcclCombineIn_t& in) {
  const nb::handle given = items.next();
  const int64_t target = readCount(items.next(), 1);
  const int64_t rows = readCount(items.next());
  if (given.is_none()) return {};
  Dims shape{sizes.shape.localExperts};
  if (rows != 0) {
    shape = sizes.rowShape();
    shape[shape.size() - 1] = ceilDiv(sizes.capacity, rows);
  } else {
    require(sizes.shape.layout != epcclRankMajor);
  }
  const Tensor counters = read.dense(given, shape, dtypes().int32);
  in.counters = counters.as<int32_t>();
  in.counterTarget = static_cast<int32_t>(target);
  in.counterRows = rows;
  return counters;
}

}  // namespace

nb::object combine(Routing& routing, nb::handle request, bool refuseGrad) {
  const Comm& comm = routing.comm();
  const Sizes& sizes = routing.sizes();
  const TensorReader read(comm.device(), refuseGrad);
  const Dims slots{sizes.tokens, sizes.shape.topk};
  const nb::handle float32 = dtypes().float32;

  Items items(request);
  const Tensor rows = read.dense(items.next(), sizes.rowShape().append(Dims::kAny));
  require(rows && (rows.type() == ncclBfloat16 || rows.type() == ncclFloat16 || rows.type() == ncclFloat32));
  const Dims shape{sizes.tokens, rows.shape.back()};
  const bool weighted = readFlag(items.next());
  const Tensor weights = read.dense(items.next(), slots, float32);
  require(!weights || (weighted && sizes.fixed));
  const Tensor firstBias = read.dense(items.next(), shape, rows.dtype);
  const Tensor secondBias = read.dense(items.next(), shape, rows.dtype);
  const Tensor slotValues = read.dense(items.next(), sizes.slotShape(), float32);
  const Tensor slotValuesOut = read.dense(items.next(), slots, float32);
  require(static_cast<bool>(slotValues) == static_cast<bool>(slotValuesOut));
  const Counters counters(read, items.next(), comm.info().nranks, sizes.shape.localExperts);
  Tensor result = read.dense(items.next(), shape, rows.dtype);
  const bool split = readFlag(items.next());
  Transfer transfer(comm.device(), items.next());

  epcclCombineIn_t in = EPCCL_COMBINE_IN_INITIALIZER;
  in.sms = static_cast<int>(readCount(items.next()));
  in.quantize = readQuantize(items.next());
  require(in.quantize == epcclQuantizeNone ||
          (in.quantize == epcclQuantizeFp8Per128 && rows.type() != ncclFloat32));
  const Tensor rowCounters = readRowCounters(read, items, sizes, in);
  if (weighted) in.flags |= weights ? EPCCL_TOKEN_WEIGHTS : EPCCL_WEIGHTED;
  if (slotValues) in.flags |= EPCCL_WEIGHT_GRADS;
  if (split) in.flags |= EPCCL_SPLIT;
  in.rows = rows.data;
  in.type = rows.type();
  in.hidden = shape[1];
  in.weightGrads = slotValues.as<float>();
  in.tokenWeights = weights.as<float>();

  transfer.keep(rows, weights, firstBias, secondBias, slotValues, slotValuesOut, counters.waitNanoseconds,
                counters.incomplete, rowCounters, result);
  if (!result) result = transfer.empty(shape, rows.dtype);
  epcclCombineOut_t out = EPCCL_COMBINE_OUT_INITIALIZER;
  out.rows = result.data;
  out.tokens = sizes.tokens;
  out.biases[0] = firstBias.data;
  out.biases[1] = secondBias.data;
  out.weightGrads = slotValuesOut.as<float>();
  out.waitNanoseconds = counters.waitNanoseconds.as<int64_t>();
  out.incomplete = counters.incomplete.as<int32_t>();
  routing.launch(epcclCombine, in, out, transfer);
  return nb::borrow(result.object);
}

}  // namespace epccl::python
