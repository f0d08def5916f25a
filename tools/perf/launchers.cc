#include "perf/launchers.h"

#include <netdb.h>

#include <bit>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <thread>

#include "base/error.h"
#include "base/listener.h"
#include "base/text.h"

namespace epccl::perf {
namespace {

constexpr int kLastPort = 65535;
constexpr double kForEverSeconds = 365 * 24 * 3600;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr) fail(ncclInvalidArgument, "the launcher did not set {}", name);
  return value;
}

int number(const char* name, int64_t least, int64_t most = INT32_MAX) {
  const std::optional<int64_t> value = parseInteger(variable(name));
  if (!value || *value < least || *value > most) {
    fail(ncclInvalidArgument, "{}={} is not a number from {} to {}", name, variable(name), least, most);
  }
  return static_cast<int>(*value);
}

// IPv4 first, so that all hosts choose alike. A null host gives the wildcard address.
std::optional<SocketAddress> resolve(const char* host, int port, int family, int flags) {
  const addrinfo hints{.ai_flags = flags, .ai_family = family, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(host, std::to_string(port).c_str(), &hints, &found) != 0) return std::nullopt;
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    if (entry->ai_family == AF_INET) return SocketAddress(entry->ai_addr);
  }
  return SocketAddress(found->ai_addr);
}

ListenHandle listenHandleTo(const Job& job) {
  const std::optional<SocketAddress> address = resolve(job.host.c_str(), job.port, AF_UNSPEC, 0);
  if (!address) fail(ncclSystemError, "cannot find the address of {}, where process 0 runs", job.host);
  const std::array<uint64_t, 2> token{std::hash<std::string>()(job.name), static_cast<uint64_t>(job.count)};
  return {*address, std::bit_cast<Token>(token)};
}

// To its own host a name often means loopback, and something else to the others.
SocketAddress listeningAddress(const Job& job, const SocketAddress& resolved) {
  const bool isExact =
      job.host == "localhost" || resolve(job.host.c_str(), job.port, AF_UNSPEC, AI_NUMERICHOST);
  return isExact ? resolved : resolve(nullptr, job.port, resolved.family(), AI_PASSIVE).value();
}

std::vector<Socket> admitOthers(const Job& job, const ListenHandle& listenHandle, const Deadline& deadline) {
  Listener listener(listeningAddress(job, listenHandle.address), listenHandle.token);
  std::vector<Socket> sockets(job.count - 1);
  for (int admitted = 1; admitted < job.count; ++admitted) {
    Socket socket = listener.accept(deadline);
    int index = 0;
    socket.receiveAll(&index, sizeof index, deadline);
    if (index < 1 || index >= job.count || sockets[index - 1]) {
      fail(ncclInvalidUsage, "{} joined as process {}, which is taken or out of range", socket.peer().host(),
           index);
    }
    sockets[index - 1] = std::move(socket);
  }
  return sockets;
}

std::vector<Socket> callFirst(const Job& job, const ListenHandle& listenHandle, const Deadline& deadline) {
  std::vector<Socket> sockets;
  while (sockets.empty()) {
    try {
      sockets.push_back(dial(listenHandle, deadline));
    } catch (const Error&) {  // process 0 may start last
      deadline.check("connecting to process 0 at " + listenHandle.address.toString());
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    }
  }
  sockets[0].sendAll(&job.index, sizeof job.index, deadline);
  return sockets;
}

}  // namespace

// torchrun's own store listens on MASTER_PORT.
std::optional<Job> torchrunJob() {
  if (std::getenv("TORCHELASTIC_RUN_ID") == nullptr) return std::nullopt;
  const int count = number("WORLD_SIZE", 1);
  if (count == 1) return std::nullopt;
  const int port = number("MASTER_PORT", 1, kLastPort);
  return Job{number("RANK", 0, count - 1), count, variable("MASTER_ADDR"),
             port == kLastPort ? port - 1 : port + 1, variable("TORCHELASTIC_RUN_ID")};
}

// A batch script has a job's variables too, but only srun sets a step's.
std::optional<Job> slurmJob() {
  constexpr int64_t kFirstPort = 20000;  // below the ports that the kernel hands out
  constexpr int64_t kPorts = 10000;
  if (std::getenv("SLURM_STEP_NUM_TASKS") == nullptr) return std::nullopt;
  const int count = number("SLURM_STEP_NUM_TASKS", 1);
  if (count == 1) return std::nullopt;
  const int64_t job = number("SLURM_JOB_ID", 0);
  const int64_t step = number("SLURM_STEP_ID", 0);
  return Job{number("SLURM_PROCID", 0, count - 1), count, firstHostIn(variable("SLURM_STEP_NODELIST")),
             static_cast<int>(kFirstPort + (job * 61 + step) % kPorts), fmt::format("{}.{}", job, step)};
}

std::string firstHostIn(std::string_view slurmList) {
  std::string host;
  bool inBrackets = false;
  bool pastFirst = false;
  for (const char character : slurmList) {
    if (character == '[' || character == ']') {
      inBrackets = character == '[';
      pastFirst = false;
    } else if (!inBrackets && character == ',') {
      break;
    } else if (inBrackets && (character == ',' || character == '-')) {
      pastFirst = true;
    } else if (!pastFirst) {
      host += character;
    }
  }
  return host;
}

int runJob(const Job& job, double timeoutSeconds, const std::function<int(const Processes&)>& body) {
  const ListenHandle listenHandle = listenHandleTo(job);
  const std::vector<Socket> sockets =
      (job.index == 0 ? admitOthers : callFirst)(job, listenHandle, Deadline::after(timeoutSeconds));
  for (const Socket& socket : sockets) socket.keepAlive(timeoutSeconds);

  // Checking a large result may take any time, and a process that ends closes its socket.
  const Deadline never = Deadline::after(kForEverSeconds);
  const auto allGather = [&](const void* mine, void* all, size_t bytes) {
    if (job.index != 0) {
      sockets[0].sendAll(mine, bytes, never);
      return sockets[0].receiveAll(all, bytes * job.count, never);
    }
    auto* next = static_cast<char*>(std::memcpy(all, mine, bytes));
    for (const Socket& socket : sockets) socket.receiveAll(next += bytes, bytes, never);
    for (const Socket& socket : sockets) socket.sendAll(all, bytes * job.count, never);
  };
  return body({job.index, job.count, allGather});
}

}  // namespace epccl::perf
