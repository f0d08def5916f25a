#include "perf/processes.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <map>
#include <thread>

#include "base/error.h"
#include "base/shared_library.h"
#include "base/text.h"
#include "perf/launchers.h"
#include "perf/mpi_module.h"
#include "perf/options.h"

namespace epccl::perf {
namespace {

using Body = std::function<int(const Processes&)>;

// Lives in memory that forked processes share.
class Blackboard {
 public:
  explicit Blackboard(int processes) : processes_(processes) {
    pthread_barrierattr_t shared;
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&barrier_, &shared, processes);
    pthread_barrierattr_destroy(&shared);
  }

  void allGather(int process, const void* mine, void* all, size_t bytes) {
    if (bytes * processes_ > sizeof data_) fail(ncclInvalidArgument, "too many ranks");
    std::memcpy(data_ + process * bytes, mine, bytes);
    pthread_barrier_wait(&barrier_);
    std::memcpy(all, data_, bytes * processes_);
    pthread_barrier_wait(&barrier_);
  }

 private:
  int processes_;
  pthread_barrier_t barrier_{};
  std::byte data_[Processes::kMostBytes]{};
};

int exitStatusOf(int process, int waitStatus) {
  if (WIFEXITED(waitStatus)) return WEXITSTATUS(waitStatus);
  fmt::print(stderr, "epccl-perf: process {} was ended by a signal: {}\n", process,
             strsignal(WTERMSIG(waitStatus)));
  return kFailure;
}

// Returns the first failure. The other processes then get a moment to end their kernels, because one that is
// killed in a kernel spoils an MPS server; those that wait for the failed process are killed.
int supervise(std::map<pid_t, int> children) {
  int result = kSuccess;
  int status = 0;
  while (result == kSuccess && !children.empty()) {
    const pid_t pid = wait(&status);
    if (pid < 0 && errno != EINTR) failErrno("wait");
    if (const auto child = children.extract(pid)) result = exitStatusOf(child.mapped(), status);
  }
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(2);
  for (const auto& [pid, process] : children) {
    while (waitpid(pid, &status, WNOHANG) == 0) {
      if (std::chrono::steady_clock::now() > deadline) kill(pid, SIGKILL);
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
  }
  return result;
}

int runForked(int count, const Body& body) {
  void* memory = mmap(nullptr, sizeof(Blackboard), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) failErrno("mmap");
  auto* board = new (memory) Blackboard(count);

  std::signal(SIGCHLD, SIG_DFL);  // an inherited SIG_IGN would discard the children's statuses
  std::fflush(nullptr);
  const pid_t parent = getpid();
  std::map<pid_t, int> children;
  for (int index = 0; index < count; ++index) {
    const pid_t pid = fork();
    if (pid < 0) failErrno("cannot start process {} of {}", index, count);
    if (pid == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      if (getppid() != parent) return kFailure;
      return body({index, count, std::bind_front(&Blackboard::allGather, board, index)});
    }
    children[pid] = index;
  }
  return supervise(std::move(children));
}

std::optional<int64_t> processesOfMpiLauncher() {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}) {
    if (const char* size = std::getenv(name)) return parseInteger(size);
  }
  return std::nullopt;
}

bool startedByMpi() {
  const std::optional<int64_t> count = processesOfMpiLauncher();
  return count ? *count != 1 : std::getenv("PMIX_RANK") != nullptr;
}

// MPI is linked into a module of its own, so that the program starts where there is no MPI.
const MpiModule& loadMpi() {
  const auto bin = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  std::string why;
  for (const char* folder : {EPCCL_BIN_TO_LIB, "../lib"}) {  // installed, or in the build folder
    if (const auto module = SharedLibrary::load(bin / folder / "libepccl-perf-mpi.so", &why)) {
      const MpiModule* functions = nullptr;
      module->bind(functions, "epcclPerfMpi");
      return *functions;
    }
  }
  fail(ncclSystemError, "cannot join the MPI job: {}. Build epccl with this MPI installed, or use --ranks",
       why);
}

int runUnderMpi(const Body& body) {
  const MpiModule& mpi = loadMpi();
  Processes processes{.allGather = mpi.allGather};
  const std::optional<int64_t> started = processesOfMpiLauncher();
  mpi.join(&processes.index, &processes.count);
  // Under another MPI's launcher each process is a job of its own, which would pass having checked nothing.
  if (started && *started != processes.count) {
    mpi.leave();
    fail(ncclSystemError,
         "the launcher started {} processes, but MPI counts {}. Build epccl with the launcher's MPI",
         *started, processes.count);
  }
  const int status = body(processes);
  mpi.leave();
  return status;
}

}  // namespace

// One launcher may have started another, whose processes inherit its variables. So the innermost comes first.
int runProcesses(const Options& options, const Body& body) {
  const int count = options.processes;
  const auto join = [&](Job job) {
    if (options.port != 0) job.port = options.port;
    return runJob(job, options.patienceSeconds(), body);
  };
  if (const std::optional<Job> job = count == 0 ? torchrunJob() : std::nullopt) return join(*job);
  if (startedByMpi()) {
    if (count > 0) fail(ncclInvalidArgument, "--ranks starts its own processes; leave it out under mpirun");
    return runUnderMpi(body);
  }
  if (const std::optional<Job> job = count == 0 ? slurmJob() : std::nullopt) return join(*job);
  if (count > 1) return runForked(count, body);
  return body(
      {.allGather = [](const void* mine, void* all, size_t bytes) { std::memcpy(all, mine, bytes); }});
}

}  // namespace epccl::perf
