#include "perf/moe_data.h"

#include <cmath>
#include <cstring>
#include <numeric>

#include "reference/arithmetic.h"
#include "reference/numbers.h"
#include "reference/workload.h"

namespace epccl::perf {
namespace {

// Exact in float32, and different for neighbouring elements of a slot array.
float slotGradAt(int rank, int64_t element) {
  return static_cast<float>(reference::mix({static_cast<uint64_t>(rank), static_cast<uint64_t>(element)}) %
                            (1 << 24));
}

}  // namespace

MoeData::MoeData(Rank& rank, const Options& options, reference::Routing routing)
    : rank_(rank), device_(rank.device()), options_(options), routing_(std::move(routing)) {
  const int64_t tokenCount = routing_.batch(rank.index()).tokens;
  const ncclDataType_t type = options.type.id;
  const int64_t hidden = options.hidden;
  const int64_t rows = arrivals().bufferRows;
  const int localExperts = routing_.shape().localExperts;

  tokens = allocateRows(device_, type, tokenCount, hidden);
  fillRows(device_, tokens, std::bind_front(&MoeData::makeToken, this, rank.index()));
  ids = device_.upload(routing_.batch(rank.index()).ids);
  weights = device_.upload(routing_.batch(rank.index()).weights);

  if (quantized()) {
    const int64_t scales = quantizing().scaleCount(hidden);
    globalScale = device_.upload(std::vector{kGlobalScale});
    received = allocate(options.registered, ncclUint8, rows, quantizing().codeBytes(hidden));
    receivedScales = options.swizzle
                         ? allocate(options.registered, ncclUint8, matrices(),
                                    reference::swizzledBytes(arrivals().capacity, scales))
                         : allocate(options.registered,
                                    quantizing().scaleBytes() == 1 ? ncclUint8 : ncclUint32, rows, scales);
  } else {
    received = allocate(options.registered, type, rows, hidden);
  }
  if (rankMajor()) {
    receivedIds = allocateRows(device_, ncclInt64, rows, options.topk);
    receivedWeights = allocateRows(device_, ncclFloat32, rows, options.topk);
  }
  expertCounts = allocateRows(device_, ncclInt32, localExperts, 1);
  expertOffsets = allocateRows(device_, ncclInt32, localExperts + 1, 1);

  results = allocateRows(device_, type, tokenCount, hidden);
  expertRows = allocate(options.inPlace, type, rows, hidden);
  fillRows(device_, expertRows, std::bind_front(&MoeData::makeExpertRow, this, rank.index()));
  if (options.bias) {
    bias = allocateRows(device_, type, tokenCount, hidden);
    fillRows(device_, bias, std::bind_front(&MoeData::makeBias, this));
  }
  if (options.counters) {
    const int64_t blocks = (arrivals().capacity + kCounterRows - 1) / kCounterRows;
    counters = device_.upload(std::vector(matrices() * blocks, kCounterTarget));
  }
  if (!options.backward) return;
  const int64_t slots = rankMajor() ? options.topk : 1;
  products = allocateRows(device_, ncclFloat32, rows, slots);
  tokenGrads = allocateRows(device_, ncclFloat32, tokenCount, options.topk);
  slotGrads = allocateRows(device_, ncclFloat32, rows * slots, 1);
  fillRows(device_, slotGrads, [&](int64_t element, void* grad) {
    *static_cast<float*>(grad) = slotGradAt(rank.index(), element);
  });
}

Rows MoeData::allocate(bool registered, ncclDataType_t type, int64_t rows, int64_t columns) const {
  if (!registered) return allocateRows(device_, type, rows, columns);
  return {rank_.allocateRegistered(rows * columns * reference::elementBytes(type)), type, columns};
}

int64_t MoeData::bytesIn(epcclQuantize_t quantize) const {
  if (quantize == epcclQuantizeNone) return options_.rowBytes();
  const reference::Quantizing format{quantize};
  return format.codeBytes(options_.hidden) + format.scaleCount(options_.hidden) * format.scaleBytes();
}

void MoeData::makeBias(int64_t token, void* row) const {
  reference::tokenRow(kSeed + 1, rank_.index(), token, options_.type.id, options_.hidden, row);
}

void MoeData::makeToken(int source, int64_t token, void* row) const {
  reference::tokenRow(kSeed, source, token, options_.type.id, options_.hidden, row);
}

void MoeData::makeExpertRow(int rank, int64_t index, void* row) const {
  const uint64_t key = reference::mix({kSeed, static_cast<uint64_t>(rank), static_cast<uint64_t>(index)});
  reference::fillRandom(key, options_.type.id, options_.hidden, row);
}

void MoeData::poisonDispatchOutputs() const {
  for (const Rows* rows : {&received, &receivedScales, &receivedIds, &receivedWeights, &expertCounts,
                           &expertOffsets, &products}) {
    device_.fill(rows->buffer, kPoison);
  }
}

void MoeData::poisonResults() const {
  for (const Rows* rows : {&results, &tokenGrads}) device_.fill(rows->buffer, kPoison);
}

int64_t MoeData::countedRows() const {
  std::vector<int32_t> counts(routing_.shape().localExperts);
  device_.copyNow(counts.data(), expertCounts.buffer.data(), expertCounts.buffer.bytes);
  return std::accumulate(counts.begin(), counts.end(), int64_t{0});
}

int64_t MoeData::wrongInArrivals(const Rows& rows, const Expectation& expect) const {
  auto next = arrivals().rows.begin();
  return countWrong(device_, rows, [&](int64_t index, void* row) {
    if (next != arrivals().rows.end() && next->index == index) {
      expect(*next++, row);
    } else {
      std::memset(row, static_cast<int>(kPoison), rows.rowBytes());
    }
  });
}

int64_t MoeData::wrongInReceivedRows() const {
  if (options_.backward) return wrongInBackwardRows();
  if (quantized()) return wrongInQuantizedRows();
  return wrongInArrivals(received,
                         [&](const auto& from, void* row) { makeToken(from.source, from.token, row); });
}

// The scales are kept from the pass over the rows, so that each row is quantised once.
int64_t MoeData::wrongInQuantizedRows() const {
  const int64_t count = quantizing().scaleCount(options_.hidden);
  const int64_t capacity = arrivals().capacity;
  const int64_t pitch = receivedScales.rowBytes();
  std::vector<std::byte> scales(receivedScales.buffer.bytes, kPoison);
  std::vector<std::byte> ofRow((count + 3) / 4 * 4);  // the swizzle pads with zeros
  std::vector<std::byte> token(options_.rowBytes());
  const int64_t wrongCodes = wrongInArrivals(received, [&](const auto& from, void* row) {
    makeToken(from.source, from.token, token.data());
    reference::quantizeRow(token.data(), options_.type.id, options_.hidden, quantizing(),
                           static_cast<uint8_t*>(row),
                           options_.swizzle ? ofRow.data() : &scales[from.index * pitch]);
    for (int64_t scale = 0; options_.swizzle && scale < std::ssize(ofRow); ++scale) {
      scales[from.index / capacity * pitch + reference::swizzledOffset(from.index % capacity, scale, count)] =
          ofRow[scale];
    }
  });
  return wrongCodes + countWrong(device_, receivedScales, [&](int64_t index, void* row) {
           std::memcpy(row, &scales[index * pitch], pitch);
         });
}

int64_t MoeData::wrongInBackwardRows() const {
  const ncclDataType_t type = options_.type.id;
  std::vector<reference::DotProduct> expected(arrivals().bufferRows);
  std::vector<std::byte> token(options_.rowBytes());
  const int64_t wrongRows = wrongInArrivals(received, [&](const auto& from, void* row) {
    makeToken(from.source, from.token, token.data());
    makeExpertRow(rank_.index(), from.index, row);
    expected[from.index] = reference::dotProduct(token.data(), row, type, options_.hidden);
    reference::scaleRow(token.data(), type, options_.hidden, routing_.rowWeight(rank_.index(), from), row);
  });
  // The order of a product's terms is open, so whatever is within the tolerance stands as expected.
  std::vector<float> found(arrivals().bufferRows * products.columns);
  device_.copyNow(found.data(), products.buffer.data(), products.buffer.bytes);
  return wrongRows + wrongInArrivals(products, [&](const auto& from, void* row) {
           const auto [value, tolerance] = expected[from.index];
           for (int64_t column = 0; column < products.columns; ++column) {
             const float product = found[from.index * products.columns + column];
             const bool isOurs =
                 !rankMajor() || routing_.targets(from.source, from.token)[column].rank == rank_.index();
             const float nearest =
                 std::abs(product - value) <= tolerance ? product : static_cast<float>(value);
             static_cast<float*>(row)[column] = isOurs ? nearest : 0.0F;
           }
         });
}

int64_t MoeData::wrongInTokenGrads() const {
  return countWrong(device_, tokenGrads, [&](int64_t token, void* row) {
    const auto targets = routing_.targets(rank_.index(), token);
    for (int64_t slot = 0; slot < std::ssize(targets); ++slot) {
      const auto& [rank, expert, theirRow] = targets[slot];
      const int64_t element = rankMajor() ? theirRow * options_.topk + slot : theirRow;
      static_cast<float*>(row)[slot] = theirRow >= 0 ? slotGradAt(rank, element) : 0.0F;
    }
  });
}

int64_t MoeData::wrongInRoutingOutputs() const {
  const auto wrongInList = [&](const Rows& rows, const std::vector<int32_t>& expected) {
    return countWrong(device_, rows,
                      [&](int64_t i, void* row) { *static_cast<int32_t*>(row) = expected[i]; });
  };
  const auto wrongInSlots = [&]<typename T>(const Rows& rows, T elsewhere, auto here) {
    return wrongInArrivals(rows, [&](const reference::Row& from, void* row) {
      const auto targets = routing_.targets(from.source, from.token);
      for (size_t slot = 0; slot < targets.size(); ++slot) {
        static_cast<T*>(row)[slot] = targets[slot].rank == rank_.index() ? here(from, slot) : elsewhere;
      }
    });
  };
  const auto id = [&](const auto& from, size_t slot) {
    return routing_.targets(from.source, from.token)[slot].localExpert;
  };
  const auto weight = [&](const auto& from, size_t slot) {
    return routing_.weights(from.source, from.token)[slot];
  };
  return wrongInList(expertCounts, arrivals().expertCounts) +
         wrongInList(expertOffsets, arrivals().expertOffsets) + wrongInSlots(receivedIds, int64_t{-1}, id) +
         wrongInSlots(receivedWeights, 0.0f, weight);
}

int64_t MoeData::wrongInResults(const reference::Nodes& nodes) const {
  std::vector<std::byte> scratch(options_.rowBytes());
  const auto expertRow = [&](const reference::Target& target) {
    makeExpertRow(target.rank, target.row, scratch.data());
    return scratch.data();
  };
  const reference::Combine combine{options_.type.id,   options_.hidden, weighted(), expertRow, nodes, {},
                                   options_.fp8Combine};
  std::vector<std::byte> biasRow(options_.rowBytes());
  return wrongInTokenGrads() + countWrong(device_, results, [&](int64_t token, void* row) {
           if (options_.bias) makeBias(token, biasRow.data());
           reference::combineToken(routing_, combine, rank_.index(), token, row,
                                   options_.bias ? biasRow.data() : nullptr);
         });
}

}  // namespace epccl::perf
