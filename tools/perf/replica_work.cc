#include "perf/replica_work.h"

#include <numeric>

#include "reference/numbers.h"

namespace epccl::perf {
namespace {

constexpr int kMatrices = 3;  // of an expert: gate, up and down

template <class T>
std::vector<T> download(Device& device, const Buffer& buffer) {
  std::vector<T> values(buffer.bytes / sizeof(T));
  device.copyNow(values.data(), buffer.data(), buffer.bytes);
  return values;
}

template <class T>
int64_t wrongIn(Device& device, const Buffer& buffer, const std::vector<T>& expected) {
  const std::vector<T> found = download<T>(device, buffer);
  return std::inner_product(found.begin(), found.end(), expected.begin(), int64_t{0}, std::plus(),
                            std::not_equal_to());
}

}  // namespace

ReplicaWork::ReplicaWork(Rank& rank, const Options& options, const std::vector<reference::Batch>& batches)
    : rank_(rank),
      device_(rank.device()),
      options_(options),
      expected_{rank.count(), options.experts, options.replicas},
      expertBytes_(kMatrices * options.intermediate * options.rowBytes()),
      ids_(device_.upload(batches[rank.index()].ids)),
      table_(device_.upload(expected_.table)),
      quotas_(device_.upload(std::vector<int32_t>(expected_.places()))),
      owned_(device_.allocate(expected_.localExperts * expertBytes_)),
      spare_(rank.allocateRegistered(options.replicas * expertBytes_)) {
  const Buffer places = device_.allocate(ids_.bytes);
  rank.together(balanceCall(0, places));
  expected_.table = download<int32_t>(device_, table_);
  expected_.quotas = download<int32_t>(device_, quotas_);
  for (int expert = 0; expert < options.experts; ++expert) {
    if (expected_.rankAt(expected_.homeOf(expert)) == rank.index() && expected_.placesOf(expert).size() > 1)
      sources_.push_back(expert);
  }
  for (int entry = rank.index() * options.replicas; entry < (rank.index() + 1) * options.replicas; ++entry) {
    if (expected_.table[entry] >= 0) held_.push_back(entry);
  }
}

epcclReplicas_t ReplicaWork::describe(int sms) const {
  epcclReplicas_t replicas = EPCCL_REPLICAS_INITIALIZER;
  replicas.experts = options_.experts;
  replicas.spares = options_.replicas;
  replicas.sms = sms;
  replicas.table = table_.data<int32_t>();
  replicas.quotas = quotas_.data<int32_t>();
  return replicas;
}

Work ReplicaWork::balanceCall(int sms, const Buffer& places) const {
  epcclSlots_t slots = EPCCL_SLOTS_INITIALIZER;
  slots.tokens = ids_.bytes / static_cast<int64_t>(sizeof(int64_t)) / options_.topk;
  slots.topk = options_.topk;
  slots.ids = ids_.data();
  slots.places = places.data();
  return [this, slots, replicas = describe(sms)] {
    rank_.check(epcclBalance(&replicas, &slots, rank_.comm(), device_.stream()), "epcclBalance");
  };
}

Operation ReplicaWork::balance(int sms, const Buffer& places, const std::vector<int64_t>& expected) const {
  return {"balance", balanceCall(sms, places),
          [this, places] {
            for (const Buffer& output : {places, quotas_}) device_.fill(output, kPoison);
            device_.fill(table_, std::byte{0xff});  // with masking it is read
          },
          [this, places, expected] {
            return wrongIn(device_, places, expected) + wrongIn(device_, table_, expected_.table) +
                   wrongIn(device_, quotas_, expected_.quotas);
          },
          2 * ids_.bytes};
}

// A place of this rank.
Rows ReplicaWork::rowsAt(int place) const {
  const int local = place % expected_.placesARank();
  const int spare = local - expected_.localExperts;
  const Buffer& block = spare < 0 ? owned_ : spare_;
  return {{{block.memory, block.data() + (spare < 0 ? local : spare) * expertBytes_}, expertBytes_},
          options_.type.id,
          options_.hidden};
}

RowMaker ReplicaWork::contentOf(int place) const {
  return [this, place](int64_t index, void* row) {
    reference::tokenRow(kSeed + 2, place, index, options_.type.id, options_.hidden, row);
  };
}

epcclExpertTensor_t ReplicaWork::tensor() const {
  return {owned_.data(), spare_.data(), expertBytes_ / options_.type.bytes, options_.type.id};
}

// Gives each place that takes part content of its own.
void ReplicaWork::fill() const {
  const auto fillAt = [&](int place) { fillRows(device_, rowsAt(place), contentOf(place)); };
  for (const int expert : sources_) fillAt(expected_.homeOf(expert));
  for (const int entry : held_) fillAt(expected_.placeOfEntry(entry));
}

Operation ReplicaWork::copyWeights(int sms) const {
  fill();
  return {"weights",
          [this, replicas = describe(sms), weights = tensor()] {
            rank_.check(epcclCopyToReplicas(&replicas, nullptr, &weights, 1, rank_.comm(), device_.stream()),
                        "epcclCopyToReplicas");
          },
          [this] { fill(); },
          [this] {
            int64_t wrong = 0;
            for (const int entry : held_) {
              wrong += countWrong(device_, rowsAt(expected_.placeOfEntry(entry)),
                                  contentOf(expected_.homeOf(expected_.table[entry])));
            }
            return wrong;
          },
          (std::ssize(sources_) + std::ssize(held_)) * expertBytes_,
          exchangedBytes()};
}

Operation ReplicaWork::addGradients(int sms) const {
  const auto wrongSums = [this](int expert) {
    const std::vector<int> places = expected_.placesOf(expert);
    std::vector<std::byte> term(options_.rowBytes());
    return countWrong(device_, rowsAt(places.front()), [&](int64_t index, void* row) {
      contentOf(places.front())(index, row);
      for (const int place : std::span(places).subspan(1)) {
        contentOf(place)(index, term.data());
        reference::addElements(row, term.data(), options_.type.id, options_.hidden);
      }
    });
  };
  return {"gradients",
          [this, replicas = describe(sms), gradients = tensor()] {
            rank_.check(epcclAddFromReplicas(&replicas, &gradients, 1, rank_.comm(), device_.stream()),
                        "epcclAddFromReplicas");
          },
          [this] { fill(); },
          [this, wrongSums] {
            return std::transform_reduce(sources_.begin(), sources_.end(), int64_t{0}, std::plus(),
                                         wrongSums);
          },
          (2 * std::ssize(sources_) + std::ssize(held_)) * expertBytes_,
          exchangedBytes()};
}

int64_t ReplicaWork::exchangedBytes() const {
  int64_t given = 0;
  for (const int expert : sources_) given += std::ssize(expected_.placesOf(expert)) - 1;
  return std::max(given, std::ssize(held_)) * expertBytes_;
}

}  // namespace epccl::perf
