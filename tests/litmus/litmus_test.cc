// Each ordering that the kernels assume of NVLink, PCIe and a NIC, tried many times between every two GPUs
// (EPCCL_TEST_GPUS), and between each and its host.
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <deque>

#include "base/error.h"
#include "gpu/launch/loaded_code.h"
#include "gpu/runtime/memory.h"
#include "litmus/kernels.h"
#include "net/ends.h"
#include "support/world.h"
#include "topology/nic.h"

namespace epccl::litmus {
namespace {

constexpr size_t kCellsBytes = size_t{kBlocks} * kCellBytes;
constexpr size_t kSignalsBytes = size_t{kBlocks} * kSignalStride * sizeof(uint64_t);

// A GPU, with a stream of its own.
struct Party {
  explicit Party(int ordinal)
      : device(std::make_shared<gpu::Device>(ordinal, [](const gpu::DeviceTraits&) { loadKernels(); })),
        allocator(device, nullptr),
        counts(allocator.allocate(sizeof(Tally))) {
    const gpu::ContextScope scope(device->context());
    reads = {Read::kLoads, Read::kCpAsync};
    writes = {Write::kStores};
    if (!gpu::loadedCodeHasTma()) return;
    reads.push_back(Read::kTma);
    writes.push_back(Write::kTma);
  }

  void prepare() { allocator.clear(counts->data(), sizeof(Tally)); }
  void start(Role role, Side side) {
    const gpu::ContextScope scope(device->context());
    side.tally = reinterpret_cast<Tally*>(counts->data());
    launch(role, side, device->stream());
  }
  // Behind the kernel, on its stream.
  Tally finish() {
    Tally tally{};
    allocator.copy(&tally, counts->data(), sizeof tally);
    EXPECT_EQ(tally.timeOuts, 0U);
    EXPECT_EQ(tally.blocksDone, uint32_t{kBlocks});
    return tally;
  }

  std::shared_ptr<gpu::Device> device;
  gpu::DeviceAllocator allocator;
  std::unique_ptr<Memory> counts;
  std::vector<Read> reads;
  std::vector<Write> writes;
};

// Memory of one party, shared as a workspace is: cells, and then signals.
struct Workspace {
  Workspace(Party& owner, Party& other)
      : own(owner.allocator.allocateShareable(kCellsBytes + kSignalsBytes)),
        view(other.allocator.map(own.handle)) {}

  ShareableMemory own;
  std::unique_ptr<Memory> view;
};

uint64_t* signalsIn(const Memory& memory) { return reinterpret_cast<uint64_t*>(memory.data() + kCellsBytes); }

// Two GPUs, or two streams of one.
struct Link {
  enum class Cells { kPulled, kPushed };

  Link(Party& from, Party& to) : writer(from), reader(to), atWriter(from, to), atReader(to, from) {}

  Tally run(bool packets, Cells cells, Read read, uint32_t rounds, Flaw flaw = Flaw::kNone,
            Write write = Write::kStores) {
    for (const auto& [party, memory] : {std::pair{&writer, &atWriter}, {&reader, &atReader}}) {
      party->prepare();
      party->allocator.clear(memory->own.block->data(), kCellsBytes + kSignalsBytes);
    }
    const bool isPushed = cells == Cells::kPushed;
    writer.start(packets ? Role::kWritesPackets : Role::kWritesCells,
                 {(isPushed ? atReader.view : atWriter.own.block)->data(), signalsIn(*atReader.view),
                  signalsIn(*atWriter.own.block), nullptr, rounds, read, flaw, write});
    reader.start(packets ? Role::kReadsPackets : Role::kReadsCells,
                 {(isPushed ? atReader.own.block : atWriter.view)->data(), signalsIn(*atReader.own.block),
                  signalsIn(*atWriter.view), nullptr, rounds, read, flaw});
    writer.finish();
    return reader.finish();
  }

  Party& writer;
  Party& reader;
  Workspace atWriter;
  Workspace atReader;
};

class Litmus : public test::EngineTest {
 protected:
  static uint32_t rounds() { return test::repeats(4000, 6); }

  // In GPU memory wherever the driver grants peer access, and in the host memory that others would share.
  static void onEveryLink(const std::function<void(Link&)>& body) {
    std::deque<Party> writers;
    std::deque<Party> readers;
    for (int gpu = 0; gpu < test::gpusInUse(); ++gpu) {
      writers.emplace_back(gpu);
      readers.emplace_back(gpu);
    }
    int tried = 0;
    for (const Sharing sharing : {Sharing::kMachine, Sharing::kHost}) {
      for (int pair = 0; pair < std::ssize(writers) * std::ssize(readers); ++pair) {
        const int from = pair / test::gpusInUse();
        const int to = pair % test::gpusInUse();
        const std::string name = fmt::format("GPU {} to GPU {}, in {} memory", from, to,
                                             sharing == Sharing::kHost ? "host" : "GPU");
        SCOPED_TRACE(name);
        writers[from].allocator.setSharing(sharing);
        readers[to].allocator.setSharing(sharing);
        std::optional<Link> link;
        try {
          link.emplace(writers[from], readers[to]);
        } catch (const Error& refusal) {
          fmt::print("not tried, as epccl would not use it either: {}: {}\n", name, refusal.what());
          continue;
        }
        body(*link);
        ++tried;
      }
    }
    EXPECT_GE(tried, test::gpusInUse());
  }

  static void expectClean(const Tally& tally) {
    EXPECT_EQ(tally.stale, 0U) << "a signal overtook its rows";
    EXPECT_EQ(tally.overwritten, 0U) << "a credit overtook its loads";
    EXPECT_EQ(tally.torn, 0U) << "16 bytes were seen half written";
  }
};
EPCCL_SUITE_ON(Litmus, Gpu, epcclDeviceCuda);

TEST_P(Litmus, PulledRowsPrecedeTheirSignalAndLoadsTheirCredit) {
  onEveryLink([](Link& link) {
    for (const Read read : link.reader.reads)
      expectClean(link.run(false, Link::Cells::kPulled, read, rounds()));
  });
}

// A zero-copy dispatch pushes by TMA.
TEST_P(Litmus, PushedRowsPrecedeTheirSignalAndLoadsTheirCredit) {
  onEveryLink([](Link& link) {
    for (const Write write : link.writer.writes) {
      for (const Read read : link.reader.reads)
        expectClean(link.run(false, Link::Cells::kPushed, read, rounds(), Flaw::kNone, write));
    }
  });
}

TEST_P(Litmus, SixteenBytesArriveAsOne) {
  onEveryLink([](Link& link) { expectClean(link.run(true, Link::Cells::kPushed, Read::kLoads, rounds())); });
}

TEST_P(Litmus, EachFlawIsNoticed) {
  Party writer(0);
  Party reader(0);
  Link link(writer, reader);
  for (const Read read : reader.reads) {
    EXPECT_GT(link.run(false, Link::Cells::kPulled, read, 4, Flaw::kSignalsFirst).stale, 0U);
    EXPECT_GT(link.run(false, Link::Cells::kPulled, read, 4, Flaw::kCreditsFirst).overwritten, 0U);
  }
  EXPECT_GT(link.run(true, Link::Cells::kPushed, Read::kLoads, 4, Flaw::kHalves).torn, 0U);
}

// The host plays the proxy, whose signals lie in its own memory. It sees the cells at `staged`, once `carry`
// has moved them between there and where the GPU has them.
struct Proxy {
  static void await(uint64_t* signals, uint32_t round) {
    for (int block = 0; block < kBlocks; ++block)
      until([&] {
        return std::atomic_ref(signals[block * kSignalStride]).load(std::memory_order_acquire) >= round;
      });
  }
  static void post(uint64_t* signals, uint32_t round) {
    for (int block = 0; block < kBlocks; ++block)
      std::atomic_ref(signals[block * kSignalStride]).store(round, std::memory_order_release);
  }

  Side start(Role role, Read read) {
    gpu.prepare();
    std::ranges::fill(std::span(signals->data(), signals->bytes()), std::byte{});
    auto* words = reinterpret_cast<uint64_t*>(signals->data());
    const Side side{cells, words, words + kSignalsBytes / sizeof *words, nullptr, rounds, read, Flaw::kNone};
    gpu.start(role, side);
    return side;
  }

  Tally write(Read read) {
    const Side side = start(Role::kReadsCells, read);
    for (uint32_t round = 1; round <= rounds; ++round) {
      await(side.credit, round - 1);
      std::ranges::fill(staged, round);
      carry();
      post(side.ready, round);
    }
    return gpu.finish();
  }

  Tally read() {
    const Side side = start(Role::kWritesCells, Read::kLoads);
    Tally tally{};
    for (uint32_t round = 1; round <= rounds; ++round) {
      await(side.ready, round);
      carry();
      tally.stale += std::ranges::count(staged, round) != std::ssize(staged) ? 1 : 0;
      post(side.credit, round);
    }
    gpu.finish();
    return tally;
  }

  Party& gpu;
  uint32_t rounds;
  std::byte* cells;
  std::span<uint32_t> staged;
  std::function<void()> carry = [] {};
  std::unique_ptr<Memory> signals = gpu.allocator.allocateHost(2 * kSignalsBytes);
};

std::span<uint32_t> wordsAt(void* cells) {
  return {static_cast<uint32_t*>(cells), kCellsBytes / sizeof(uint32_t)};
}

TEST_P(Litmus, RowsInHostMemoryPrecedeTheirSignalBothWays) {
  for (int ordinal = 0; ordinal < test::gpusInUse(); ++ordinal) {
    SCOPED_TRACE(ordinal);
    Party gpu(ordinal);
    const std::unique_ptr<Memory> cells = gpu.allocator.allocateHost(kCellsBytes);
    Proxy proxy{gpu, rounds() / 4 + 4, cells->data(), wordsAt(cells->data())};
    for (const Read read : gpu.reads) expectClean(proxy.write(read));
    expectClean(proxy.read());
  }
}

// The same with the cells on the GPU, and a NIC between there and the host. It flushes as the proxy would,
// unless that is `forbidden`.
Tally throughNic(Party& gpu, net::Device& nic, uint32_t rounds, bool forbidden = false) {
  const NicMemory cells = gpu.allocator.allocateForNic(kCellsBytes);
  gpu.allocator.clear(cells.block->data(), kCellsBytes);
  std::array<net::End, 2> ends;
  ends[0].memory.resize(kCellsBytes);
  ends[0].endpoint = nic.makeRmaEndpoint({0, 2, {1}, {ends[0].memory.data(), kCellsBytes}});
  ends[1].endpoint = nic.makeRmaEndpoint(
      {1,
       2,
       {0},
       {cells.block->data(), kCellsBytes, true, cells.dmaBuf.get(), 0, gpu.device->traits().ordinal},
       0,
       cells.needsFlush && !forbidden});
  const std::array listenHandles{ends[0].endpoint->listenHandle(), ends[1].endpoint->listenHandle()};
  net::onThreads(2, [&](int end) {
    ends[end].endpoint->connect(listenHandles, [late = Deadline::after(kPatienceSeconds)](
                                                   const std::string& doing) { late.check(doing); });
  });

  int from = 0;
  bool landed = false;
  for (net::End& end : ends) end.land = [&](int, uint32_t) { landed = true; };
  Proxy proxy{gpu, rounds, cells.block->data(), wordsAt(ends[0].memory.data()), [&] {
                ASSERT_TRUE(ends[from].endpoint->put(1 - from, {0, 0, kCellsBytes}));
                until([&] {
                  for (net::End& end : ends) end.endpoint->progress(end);
                  return std::exchange(landed, false);
                });
              }};
  Tally sum{};
  const auto add = [&](const Tally& tally) {
    sum.stale += tally.stale;
    sum.overwritten += tally.overwritten;
  };
  for (const Read read : gpu.reads) add(proxy.write(read));
  from = 1;
  add(proxy.read());
  return sum;
}

TEST_P(Litmus, RowsThatANicMovesPrecedeTheirSignalBothWays) {
  const ScopedVariable loopback("EPCCL_SOCKET_IFNAME", "lo");
  const std::vector<std::string> gpuIds = [] {
    std::vector<std::string> ids;
    for (int ordinal = 0; ordinal < test::gpusInUse(); ++ordinal)
      ids.push_back(Party(ordinal).device->traits().pciBusId);
    return ids;
  }();
  const net::Devices nics = net::openDevices();
  const auto pairings = topology::pairNics(topology::Machine::discover(), gpuIds, net::infosOf(nics));
  for (int ordinal = 0; ordinal < test::gpusInUse(); ++ordinal) {
    net::Device& nic = *nics[pairings[ordinal].nic];
    SCOPED_TRACE(fmt::format("GPU {} and {}", ordinal, nic.info().name));
    Party gpu(ordinal);
    if (!(nic.info().gpuByDmaBuf || nic.info().gpuByPeerMemory) || !gpu.allocator.allocateForNic(1).block)
      GTEST_SKIP() << "no NIC reaches the GPU";
    expectClean(throughNic(gpu, nic, rounds() / 40 + 4));
    if (std::getenv("EPCCL_TEST_HIDE_WRITES") == nullptr) continue;
    const ScopedVariable unforced("EPCCL_FORCE_FLUSH", "0");
    EXPECT_GT(throughNic(gpu, nic, 4, true).stale, 0U) << "a missing flush went unnoticed";
  }
}

}  // namespace
}  // namespace epccl::litmus
