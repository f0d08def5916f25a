#include "perf/rank.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "base/error.h"

namespace epccl::perf {
namespace {

// A decode batch. Larger split calls move the rest in their second half.
constexpr int64_t kMostSplitTokens = 128;

size_t hashOf(const std::string& text) { return std::hash<std::string>()(text); }

}  // namespace

Rank::Rank(Team& team, int thread, const Options& options) : team_(team), thread_(thread) {
  orExit([&] {
    createCommunicator(options);
    device_ = onGpu() ? makeCudaDevice(info_.cudaDevice, info_.nodes > 1) : makeHostDevice();
    if (options.waits) waits_ = device_->upload(std::vector<int64_t>(count()));
    gatherInfos();
    nodes_.direct = options.direct;
  });
}

Rank::~Rank() {
  orExit([&] {
    barrier();
    check(epcclCommDestroy(std::exchange(comm_, nullptr)), "epcclCommDestroy");
  });
}

void Rank::createCommunicator(const Options& options) {
  const int rank = team_.rankOf(thread_);
  if (options.device != epcclDeviceHost) {
    const std::vector<size_t> hosts = gather(hashOf(hostName()));
    selectGpu(static_cast<int>(std::count(hosts.begin(), hosts.begin() + rank, hosts[rank])));
  }

  epcclConfig_t config = EPCCL_CONFIG_INITIALIZER;
  config.device = options.device;
  config.timeoutSeconds = options.timeoutSeconds;
  config.masking = options.masking ? 1 : 0;
  if (options.allToAll) config.sms = options.sms.front();
  if (options.split) {
    config.splitTokens = std::min(std::ranges::max(options.tokens), kMostSplitTokens);
    config.splitRowBytes = options.rowBytes();
  }

  epcclUniqueId id{};
  if (rank == 0) check(epcclGetUniqueId(&id), "epcclGetUniqueId");
  id = gather(id).front();
  check(epcclCommInitRank(&comm_, team_.size(), id, rank, nullptr, &config), "epcclCommInitRank");
  check(epcclCommGetInfo(comm_, &info_), "epcclCommGetInfo");
}

void Rank::gatherInfos() {
  RankInfo info{.ringsOnGpu = info_.linkRings == epcclLinkRingsGpu,
                .node = static_cast<int>(info_.node),
                .pid = getpid(),
                .gpu = info_.cudaDevice,
                .memorySystem = hashOf(device_->identity())};
  hostName().copy(info.host, sizeof info.host - 1);
  device_->name().copy(info.deviceName, sizeof info.deviceName - 1);
  std::string_view(info_.nic).copy(info.nic, sizeof info.nic - 1);
  infos_ = gather(info);
  for (const RankInfo& each : infos_) nodes_.nodeOfRank.push_back(each.node);
}

epcclCommStats_t Rank::stats() const {
  epcclCommStats_t stats = EPCCL_COMM_STATS_INITIALIZER;
  check(epcclCommGetStats(comm_, &stats), "epcclCommGetStats");
  return stats;
}

std::vector<int> Rank::sharers() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < count(); ++rank) {
    if (infos_[rank].memorySystem == infos_[index()].memorySystem) ranks.push_back(rank);
  }
  return ranks;
}

bool Rank::sharesGpuAcrossProcesses() const {
  return onGpu() &&
         std::ranges::any_of(sharers(), [&](int rank) { return infos_[rank].pid != infos_[index()].pid; });
}

void Rank::together(const Work& calls) {
  device_->wait();
  barrier();
  calls();
  device_->wait();
  ncclResult_t error = ncclSuccess;
  check(epcclCommGetAsyncError(comm_, &error), "epcclCommGetAsyncError");
  check(error, "a call failed while it ran");
  barrier();
}

Buffer Rank::allocateRegistered(int64_t bytes) {
  void* memory = nullptr;
  together([&] { check(epcclMemAlloc(comm_, &memory, bytes), "epcclMemAlloc"); });
  return {{memory, std::bind_front(epcclMemFree, comm_)}, bytes};
}

void Rank::check(ncclResult_t result, const char* call) const {
  if (result != ncclSuccess) fail(result, "{}: {}", call, epcclGetLastError(comm_));
}

void Rank::orExit(const Work& work) {
  try {
    work();
  } catch (const std::exception& error) {
    fmt::print(stderr, "epccl-perf: rank {}: {}\n", team_.rankOf(thread_), error.what());
    std::fflush(nullptr);
    if (comm_ != nullptr) epcclCommAbort(comm_);  // lets the peers' kernels end
    std::_Exit(kFailure);
  }
}

}  // namespace epccl::perf
