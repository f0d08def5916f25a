// Weights out to replicas, and gradients back.
#include <optional>
#include <thread>

#include "reference/numbers.h"
#include "support/balancing.h"
#include "support/step.h"
#include "support/world.h"

namespace epccl::test {
namespace {

EPCCL_SUITE(ReplicaTransfer);
EPCCL_SUITE(ReplicaTransferFailures);
EPCCL_GPU_SUITE(ReplicaTransferGraphs);

using reference::Random;
using reference::Replicas;

struct TensorShape {
  ncclDataType_t type;
  int64_t count;
};

struct TransferOptions {
  int sms = 0;
  int misalignment = 0;
  std::span<std::byte> place;
  std::vector<int32_t> held;
};

// Every place starts with content of its own.
class TensorTransfer {
 public:
  TensorTransfer(Rank& rank, const Replicas& replicas, std::vector<TensorShape> shapes,
                 const TransferOptions& options = {})
      : rank_(rank),
        options_(options),
        shapes_(std::move(shapes)),
        block_(rank.engine, options.misalignment, options.place),
        tables_(block_, replicas, false),
        held_(block_.add("held", ncclInt32, std::ssize(options.held))) {
    for (const auto [type, count] : shapes_) {
      owned_.push_back(&block_.add("owned", type, replicas.localExperts, count));
      spare_.push_back(&block_.add("spare", type, replicas.spares, count));
    }
    load(replicas);
    for (size_t index = 0; index < shapes_.size(); ++index)
      tensors.push_back(
          {owned_[index]->address(), spare_[index]->address(), shapes_[index].count, shapes_[index].type});
  }

  void load(const Replicas& replicas) {
    block_.reset();
    in = tables_.load(replicas, options_.sms);
    for (int64_t entry = 0; entry < held_.rows(); ++entry) held_.setInteger(entry, options_.held[entry]);
    for (size_t index = 0; index < shapes_.size(); ++index) {
      for (int local = 0; local < replicas.placesARank(); ++local)
        fill(index, rank_.id * replicas.placesARank() + local, imageAt(index, local));
    }
    block_.upload();
  }

  ncclResult_t call(bool adds) const { return call(adds, rank_.stream); }
  ncclResult_t call(bool adds, cudaStream_t stream) const {
    const auto count = static_cast<int>(tensors.size());
    return adds ? epcclAddFromReplicas(&in, tensors.data(), count, rank_.comm, stream)
                : epcclCopyToReplicas(&in, held_.address<int32_t>(), tensors.data(), count, rank_.comm,
                                      stream);
  }
  void run(bool adds) const {
    rank_.launched(call(adds), adds ? "epcclAddFromReplicas" : "epcclCopyToReplicas");
  }

  // `moved` holds the replicas that should have taken part.
  void check(bool adds, const Replicas& moved) {
    block_.download();
    for (size_t index = 0; index < shapes_.size(); ++index) {
      std::vector<std::byte> term(owned_[index]->rowBytes());
      for (int entry = 0; entry < std::ssize(moved.table); ++entry) {
        if (moved.table[entry] < 0) continue;
        const int home = moved.homeOf(moved.table[entry]);
        const int spare = moved.placeOfEntry(entry);
        const int to = adds ? home : spare;
        if (moved.rankAt(to) != rank_.id) continue;
        std::byte* image = imageAt(index, to % moved.placesARank());
        fill(index, adds ? spare : home, adds ? term.data() : image);
        if (adds) reference::addElements(image, term.data(), shapes_[index].type, shapes_[index].count);
      }
    }
    block_.verify(adds ? "epcclAddFromReplicas" : "epcclCopyToReplicas");
  }

  void runAndCheck(bool adds, const Replicas& moved) {
    run(adds);
    rank_.wait();
    check(adds, moved);
  }

  void checkGuards() { block_.checkGuards(); }

  epcclReplicas_t in{};
  std::vector<epcclExpertTensor_t> tensors;

 private:
  std::byte* imageAt(size_t index, int local) const {
    const int64_t spare = local - owned_[index]->rows();
    return spare < 0 ? owned_[index]->image(local) : spare_[index]->image(spare);
  }
  void fill(size_t index, int place, void* content) const {
    reference::fillRandom(reference::mix({index, static_cast<uint64_t>(place)}), shapes_[index].type,
                          shapes_[index].count, content);
  }

  Rank& rank_;
  const TransferOptions options_;
  const std::vector<TensorShape> shapes_;
  Block block_;
  ReplicaTables tables_;
  Buffer& held_;
  std::vector<Buffer*> owned_;
  std::vector<Buffer*> spare_;
};

std::span<std::byte> registered(Rank& rank) {
  constexpr size_t kBytes = 8 << 20;
  void* memory = nullptr;
  rank.quietly([&] { REQUIRE_OK(epcclMemAlloc(rank.comm, &memory, kBytes)); });
  return {static_cast<std::byte*>(memory), kBytes};
}

Replicas withTable(Replicas replicas, std::vector<int32_t> table) {
  replicas.table = std::move(table);
  return replicas;
}

void moveRandomTensors(Rank& rank) {
  const std::span memory = registered(rank);
  for (int seed = 0; seed < repeats(60, 12); ++seed) {
    rank.note(join({"seed ", seed}));
    Random random(seed);
    Random own(reference::mix({static_cast<uint64_t>(seed), static_cast<uint64_t>(rank.id)}));
    const bool adds = seed % 2 != 0;
    const Replicas replicas = randomReplicas(random, rank.ranks, 3 * rank.ranks, 3);
    std::vector<TensorShape> shapes(random.between(1, 2));
    for (TensorShape& shape : shapes) {
      shape = {random.pick({ncclBfloat16, ncclFloat16, ncclFloat32, adds ? ncclFloat32 : ncclUint8}),
               random.pick<int64_t>({1, 777, 4096, 16384, 20008, 30001})};
    }
    TransferOptions options{own.pick({0, 1, 2}), own.chance(0.2) ? 1 : 0,
                            memory.first(own.chance(0.6) ? memory.size() : 0)};
    Replicas moved = replicas;
    if (!adds && random.chance(0.4)) {
      for (int32_t& entry : moved.table) {
        options.held.push_back(random.chance(0.5) ? entry : entry + 1);
        if (options.held.back() == entry) entry = -1;
      }
    }
    TensorTransfer(rank, replicas, shapes, options).runAndCheck(adds, moved);
  }
  rank.quietly([&] { REQUIRE_OK(epcclMemFree(rank.comm, memory.data())); });
}

TEST_P(ReplicaTransfer, MovesAnyTensorsByAnyTableWhicheverRanksAreRegistered) {
  run({.ranks = ranksOr(4)}, moveRandomTensors);
}

TEST_P(ReplicaTransfer, RingsOfOneRecordSufficeAcrossNodes) {
  run({.ranks = 4,
       .environment = {{"EPCCL_RING_BYTES", "1"}, {"EPCCL_LINK_RING_BYTES", "1"}},
       .nodes = "3+1"},
      moveRandomTensors);
}

// Every rank sends and reads, and divides its bank among another number of readers.
TEST_P(ReplicaTransfer, RingsComeRoundHoweverManyPairsShareABank) {
  for (const char* ringBytes : {"1", "200000"}) {
    run({.ranks = 4, .environment = {{"EPCCL_RING_BYTES", ringBytes}}}, [](Rank& rank) {
      const Replicas replicas = withTable({4, 8, 3}, {2, 4, -1, 0, 5, 4, 1, 6, -1, 0, 3, 1});
      for (const bool adds : {false, true}) {
        TensorTransfer(rank, replicas, {{ncclFloat32, 150000}}, {.sms = 1 + rank.id % 2})
            .runAndCheck(adds, replicas);
      }
    });
  }
}

TEST_P(ReplicaTransfer, AnExpertMayHaveMoreReplicasThanAWarpHasLanes) {
  run({.ranks = 2}, [](Rank& rank) {
    const Replicas replicas = withTable({2, 2, 35}, std::vector(70, 1));
    for (const bool adds : {false, true})
      TensorTransfer(rank, replicas, {{ncclBfloat16, 2056}}).runAndCheck(adds, replicas);
  });
}

TEST_P(ReplicaTransfer, SeveralTensorsMayFollowASplitCall) {
  run({.ranks = 2}, [](Rank& rank) {
    const Replicas replicas = withTable({2, 4, 1}, {3, 0});
    Step step(rank, randomRouting({2, 8, 2}, {20}), {.flags = EPCCL_SPLIT});
    TensorTransfer transfer(rank, replicas, std::vector<TensorShape>(5, {ncclFloat32, 5000}));
    step.dispatch.run(step.plan);
    transfer.run(false);
    step.complete();
    step.combine.run(step.plan);
    step.check();
    transfer.check(false, replicas);
  });
}

TEST_P(ReplicaTransferGraphs, ASideStreamWithOneSmRunsInOrderWithAStep) {
  run({.ranks = 2}, [](Rank& rank) {
    rank.quietly([&] { rank.engine.stream(1); });
    const Replicas replicas = withTable({2, 4, 1}, {3, 0});
    Step step(rank, randomRouting({2, 8, 2}, {20}));
    TensorTransfer transfer(rank, replicas, {{ncclFloat32, 50000}}, {.sms = 1});
    if (rank.id == 0) holdUp(rank.engine.stream(1), 10);  // the step could start first
    REQUIRE_OK(transfer.call(false, rank.engine.stream(1)));
    step.runAndCheck();
    transfer.check(false, replicas);
  });
}

TEST_P(ReplicaTransferGraphs, ReplaysFollowTheTable) {
  run({.ranks = 3}, [](Rank& rank) {
    const Replicas replicas{3, 6, 2};
    const std::span memory = registered(rank);
    TensorTransfer weights(rank, replicas, {{ncclUint8, 40000}}, {.place = memory});
    TensorTransfer gradients(rank, replicas, {{ncclFloat32, 9000}});
    std::optional<Graph> graph;
    rank.quietly([&] {
      graph.emplace(rank.stream, [&] {
        weights.run(false);
        gradients.run(true);
      });
    });
    for (int round = 0; round < 3; ++round) {
      const Replicas now = withTable(replicas, {5 - round, -1, 0, 5, round, 0});
      for (TensorTransfer* transfer : {&weights, &gradients}) transfer->load(now);
      graph->launch(rank.stream);
      rank.wait();
      weights.check(false, now);
      gradients.check(true, now);
    }
  });
}

TEST_P(ReplicaTransferFailures, BadEntriesAreReportedAndLeftOut) {
  run({.ranks = 3}, [](Rank& rank) {
    for (const bool adds : {false, true}) {
      for (const int32_t bad : {6, -2, INT32_MAX}) {
        TensorTransfer transfer(rank, withTable({3, 6, 1}, {4, bad, 0}), {{ncclFloat32, 5000}});
        rank.expectReport(ncclInvalidArgument, {"table[1]"}, [&] { transfer.run(adds); });
        transfer.check(adds, withTable({3, 6, 1}, {4, -1, 0}));
      }
      Replicas shared{3, 3, 1, 1, {2, 0, 2}, {2, 0, 1}};
      TensorTransfer transfer(rank, shared, {{ncclFloat32, 5000}});
      rank.expectReport(ncclInvalidArgument, {"two experts in one place"}, [&] { transfer.run(adds); });
      transfer.check(adds, withTable(shared, {-1, 0, 1}));
    }
  });
}

// Rank 2 has another table, and so only the replicas between ranks 0 and 1 move.
TEST_P(ReplicaTransferFailures, NothingMovesBetweenRanksWhoseTablesDiffer) {
  for (const char* nodes : {"1", "2+1"}) {
    run({.ranks = 3, .environment = {{"EPCCL_LINK_RING_BYTES", "1"}}, .nodes = nodes}, [](Rank& rank) {
      const std::span memory = registered(rank);
      const Replicas ours = withTable({3, 6, 2}, {2, 5, 1, rank.id == 2 ? 4 : -1, 0, rank.id == 2 ? -1 : 3});
      for (const bool adds : {false, true}) {
        TensorTransfer transfer(rank, ours, {{ncclFloat32, 40000}}, {.place = memory});
        rank.expectReport(ncclInvalidArgument, {"another table"}, [&] { transfer.run(adds); });
        transfer.check(adds, withTable(ours, {2, -1, 1, -1, -1, -1}));
      }
      Step(rank, randomRouting({3, 9, 2}, {20})).runAndCheck();
    });
  }
}

TEST_P(ReplicaTransferFailures, ALostRankIsLeftOutAndAReplicaThatItCannotFillIsReported) {
  for (const char* nodes : {"1", "2+1"}) {
    run({.ranks = 3, .nodes = nodes, .masking = true}, [](Rank& rank) {
      const std::span memory = registered(rank);
      if (rank.id == 2) return;
      REQUIRE_OK(epcclCommSetMask(rank.comm, 2, 1, rank.stream));
      const Replicas replicas = withTable({3, 6, 2}, {2, 5, 1, -1, 0, 3});
      const Replicas moved = withTable(replicas, {2, -1, 1, -1, -1, -1});
      const std::vector<TensorShape> shapes{{ncclBfloat16, 20000}};
      TensorTransfer(rank, replicas, shapes, {.place = memory}).runAndCheck(true, moved);
      TensorTransfer(rank, replicas, shapes, {.place = memory, .held = {-1, 5, -1, -1, -1, -1}})
          .runAndCheck(false, moved);

      TensorTransfer transfer(rank, replicas, shapes);
      REQUIRE_EQ(transfer.call(false), rank.onGpu ? ncclSuccess : ncclRemoteError);
      rank.engine.synchronize();
      ncclResult_t error = ncclSuccess;
      REQUIRE_OK(epcclCommGetAsyncError(rank.comm, &error));
      REQUIRE_ERROR(error, ncclRemoteError, "rank 2 is gone", "table[1]");
      transfer.check(false, moved);
      TensorTransfer(rank, moved, shapes).runAndCheck(false, moved);
    });
  }
}

// Rank 2 aborts at some point of a stream of calls, whose results are then open.
TEST_P(ReplicaTransferFailures, TheOthersGoOnWhenARankIsLostWithinACall) {
  for (int round = 0; round < repeats(6, 2); ++round) {
    run({.ranks = 3,
         .environment = {{"EPCCL_RING_BYTES", "1"}},
         .nodes = round % 2 == 0 ? "1" : "2+1",
         .masking = true},
        [&](Rank& rank) {
          const Replicas replicas = withTable({3, 6, 2}, {2, 5, 1, 4, 0, 3});
          const reference::Batch batch =
              reference::makeBatch(1, rank.id, 50, 6, 2, reference::Distribution::kSkewed);
          Placing placing(rank, replicas, batch, 2);
          TensorTransfer transfer(rank, replicas, {{ncclFloat32, 100000}});
          rank.barrier();
          std::jthread saboteur([&] {
            std::this_thread::sleep_for(std::chrono::microseconds(700 * (round + 1)));
            if (rank.id == 2) epcclCommAbort(rank.comm);
          });
          for (int call = 0; call < 12; ++call) {
            call % 3 == 0 ? epcclBalance(&placing.in, &placing.slots, rank.comm, rank.stream)
                          : transfer.call(call % 3 == 2);
          }
          saboteur.join();
          rank.engine.synchronize();
          rank.barrier();
          transfer.checkGuards();
          if (rank.id == 2) return;
          for (int report = 0; report < 2; ++report) {  // the host and the engine may each hold one
            ncclResult_t error = ncclSuccess;
            REQUIRE_OK(epcclCommGetAsyncError(rank.comm, &error));
          }
          REQUIRE_OK(epcclCommSetMask(rank.comm, 2, 1, rank.stream));
          placing.load(batch);
          placing.balance();
          rank.wait();
          const reference::Batch other =
              reference::makeBatch(1, 1 - rank.id, 50, 6, 2, reference::Distribution::kSkewed);
          placing.checkBalance({rank.id == 0 ? batch : other, rank.id == 0 ? other : batch, {}});
          REQUIRE(placing.replicas.table[1] == 5 && placing.replicas.table[3] == 4);
          transfer.load(replicas);
          transfer.runAndCheck(true, withTable(replicas, {2, -1, 1, -1, -1, -1}));
        });
  }
}

TEST_P(ReplicaTransferFailures, BadTensorsAreNamedAndNoneMoves) {
  run({.ranks = 1}, [](Rank& rank) {
    const Replicas replicas = withTable({1, 2, 1}, {1});
    TensorTransfer transfer(rank, replicas, {{ncclFloat32, 10}, {ncclFloat32, 10}});
    const auto refuse = [&](const char* name, auto change) {
      const epcclExpertTensor_t sound = transfer.tensors[1];
      change(transfer.tensors[1]);
      REQUIRE_ERROR(transfer.call(true), ncclInvalidArgument, "tensors[1]", name);
      transfer.tensors[1] = sound;
    };
    refuse("type", [](auto& tensor) { tensor.type = ncclInt32; });
    refuse("count", [](auto& tensor) { tensor.count = 1 << 29; });
    refuse("owned", [](auto& tensor) { tensor.owned = nullptr; });
    refuse("overlap", [](auto& tensor) { tensor.spare = tensor.owned; });
    REQUIRE_ERROR(epcclCopyToReplicas(&transfer.in, nullptr, nullptr, 1, rank.comm, rank.stream),
                  ncclInvalidArgument, "tensors");
    transfer.runAndCheck(true, replicas);
  });
  run({.ranks = 2}, [](Rank& rank) {
    const TensorTransfer transfer(rank, {2, 2, 1}, {{ncclFloat32, 10 + rank.id}});
    rank.expectReport(ncclInvalidUsage, {"disagrees", "a tensor's count"}, [&] { transfer.run(false); });
  });
}

}  // namespace
}  // namespace epccl::test
