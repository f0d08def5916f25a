#include "perf/nccl_exchange.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <set>

#include "base/error.h"
#include "base/shared_library.h"
#include "base/text.h"

namespace epccl::perf {
namespace {

// NCCL refuses ranks that share a GPU unless they seem to be on different hosts.
void disguiseAsOwnHost(const Rank& rank) {
  setenv("NCCL_HOSTID", fmt::format("epccl-perf-{}", rank.index()).c_str(), 0);
  const std::string host = hostName();
  if (std::ranges::all_of(rank.infos(), [&](const RankInfo& info) { return info.host == host; })) {
    setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  }
}

bool userWantsLog() {
  const char* level = std::getenv("NCCL_DEBUG");
  return level != nullptr && (lowerCase(level) == "info" || lowerCase(level) == "trace");
}

}  // namespace

NcclExchange::NcclExchange(Rank& rank) : rank_(rank) {
  // One thread of each process changes the environment, while the others wait.
  if (rank.leadsProcess()) {
    if (rank.sharesGpuAcrossProcesses()) disguiseAsOwnHost(rank);
    if (rank.index() == 0 && !userWantsLog()) divertLog();
  }
  rank.barrier();
  bind();
  rank.check(epcclCommGetNccl(rank.comm(), &comm_), "epcclCommGetNccl");
}

// Only its log tells which transport NCCL chose. The file lives as long as the process, as NCCL expects.
void NcclExchange::divertLog() {
  const int log = memfd_create("nccl-log", MFD_CLOEXEC);
  if (log < 0) failErrno("memfd_create");
  logPath_ = fmt::format("/proc/self/fd/{}", log);
  setenv("NCCL_DEBUG", "INFO", 1);
  setenv("NCCL_DEBUG_SUBSYS", "INIT,P2P,SHM,NET", 1);
  setenv("NCCL_DEBUG_FILE", logPath_.c_str(), 1);
}

// Loaded before epccl looks for it, so that both use this copy.
void NcclExchange::bind() {
  std::string why;
  auto library = SharedLibrary::load("libnccl.so.2", &why);
  if (!library) library = SharedLibrary::load(EPCCL_NCCL_LIBRARY);
  if (!library) fail(ncclSystemError, "--compare nccl: {}. Add NCCL's folder to LD_LIBRARY_PATH", why);
  library->bind(groupStart_, "ncclGroupStart");
  library->bind(groupEnd_, "ncclGroupEnd");
  library->bind(send_, "ncclSend");
  library->bind(receive_, "ncclRecv");
  library->bind(lastError_, "ncclGetLastError");
}

void NcclExchange::exchange(const void* send, std::span<const int64_t> sendCounts, void* receive,
                            std::span<const int64_t> receiveCounts, int64_t unitBytes) const {
  cudaStream_t stream = rank_.device().stream();
  const auto* from = static_cast<const std::byte*>(send);
  auto* to = static_cast<std::byte*>(receive);
  check(groupStart_(), "ncclGroupStart");
  for (int peer = 0; peer < rank_.count(); ++peer) {
    const int64_t sent = sendCounts[peer] * unitBytes;
    const int64_t received = receiveCounts[peer] * unitBytes;
    if (sent > 0) check(send_(from, sent, ncclUint8, peer, comm_, stream), "ncclSend");
    if (received > 0) check(receive_(to, received, ncclUint8, peer, comm_, stream), "ncclRecv");
    from += sent;
    to += received;
  }
  check(groupEnd_(), "ncclGroupEnd");
}

std::string NcclExchange::transport() const {
  if (logPath_.empty()) return "the transport in its log";
  std::ifstream log(logPath_);
  const std::string transports = transportsIn(log);
  return transports.empty() ? "no connection" : transports;
}

void NcclExchange::check(ncclResult_t result, const char* call) const {
  if (result != ncclSuccess)
    fail(result, "{} gave error {}: {}", call, static_cast<int>(result), lastError_(comm_));
}

// Lines read "... Channel 00/1 : 0[0] -> 1[0] [send] via NET/Socket/0/Shared".
std::string transportsIn(std::istream& log) {
  constexpr std::string_view kVia = " via ";
  std::set<std::string> transports;
  for (std::string line; std::getline(log, line);) {
    const size_t via = line.find(kVia);
    if (via == std::string::npos || line.find(" Channel ") == std::string::npos) continue;
    const std::string route = line.substr(via + kVia.size());
    const size_t firstSlash = route.find('/');
    transports.insert(route.substr(0, route.find_first_of("/ ", firstSlash + 1)));
  }
  return fmt::format("{}", fmt::join(transports, " and "));
}

}  // namespace epccl::perf
