#pragma once

#include <epccl.h>

#include <memory>
#include <vector>

#include "perf/device.h"
#include "perf/options.h"
#include "perf/team.h"

namespace epccl::perf {

// Where a rank runs.
struct RankInfo {
  char host[65];
  char deviceName[96];
  char nic[32];
  bool ringsOnGpu;
  int node;
  int pid;
  int gpu;              // -1 on the CPU
  size_t memorySystem;  // equal for ranks that share one
};

// One rank of the run, with its communicator and its device. Construction and destruction are collective.
class Rank {
 public:
  Rank(Team& team, int thread, const Options& options);
  Rank(const Rank&) = delete;
  Rank& operator=(const Rank&) = delete;
  ~Rank();

  [[nodiscard]] int index() const { return info_.rank; }
  [[nodiscard]] int count() const { return info_.nranks; }
  [[nodiscard]] bool leadsProcess() const { return thread_ == 0; }
  [[nodiscard]] bool onGpu() const { return info_.device == epcclDeviceCuda; }
  [[nodiscard]] const epcclCommInfo_t& info() const { return info_; }
  [[nodiscard]] const std::vector<RankInfo>& infos() const { return infos_; }
  [[nodiscard]] const reference::Nodes& nodes() const { return nodes_; }
  [[nodiscard]] epcclComm_t comm() const { return comm_; }
  [[nodiscard]] Device& device() const { return *device_; }
  [[nodiscard]] const Buffer& waits() const { return waits_; }  // for waitNanoseconds; empty without --waits
  [[nodiscard]] epcclCommStats_t stats() const;

  // The ranks that share this one's memory system, itself included, in order.
  [[nodiscard]] std::vector<int> sharers() const;
  [[nodiscard]] bool sharesGpuAcrossProcesses() const;

  template <typename T>
  std::vector<T> gather(const T& value) {
    return team_.gather(thread_, value);
  }
  void barrier() { gather(0); }
  void meetThreads() { team_.meetThreads(); }

  // Runs collective calls to their end, and reports their asynchronous errors. All ranks enter before any
  // starts, and none leaves before all have finished: allocating, freeing or loading a kernel can stall
  // behind another rank's waiting kernel, so those stay outside.
  void together(const Work& calls);

  Buffer allocateRegistered(int64_t bytes);  // collective

  // Throws, with the library's message, unless `result` is success.
  void check(ncclResult_t result, const char* call) const;

  // Ends the process if `work` throws. It does so before the caller's objects are destroyed, because freeing
  // GPU memory would wait for the kernels of ranks that wait for this one.
  void orExit(const Work& work);

 private:
  void createCommunicator(const Options& options);
  void gatherInfos();

  Team& team_;
  int thread_;
  epcclComm_t comm_ = nullptr;
  epcclCommInfo_t info_ = EPCCL_COMM_INFO_INITIALIZER;
  std::unique_ptr<Device> device_;
  Buffer waits_;
  std::vector<RankInfo> infos_;
  reference::Nodes nodes_;
};

}  // namespace epccl::perf
