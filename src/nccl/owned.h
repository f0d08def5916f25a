#pragma once

#include <nccl.h>

#include <memory>
#include <mutex>
#include <vector>

#include "bootstrap/client.h"
#include "nccl/library.h"
#include "status/status.h"

namespace epccl::nccl {

// An NCCL communicator that epccl created.
class OwnedNccl {
 public:
  // Collective.
  static std::shared_ptr<OwnedNccl> create(bootstrap::Bootstrap& bootstrap, int cudaDevice);

  OwnedNccl(const NcclLibrary& nccl, int cudaDevice) : nccl_(nccl), cudaDevice_(cudaDevice) {}
  OwnedNccl(const OwnedNccl&) = delete;
  ~OwnedNccl();

  void init(int ranks, const ncclUniqueId& id, int rank, double timeoutSeconds);
  [[nodiscard]] ncclComm_t get() const { return comm_; }

  // Lets its work finish at destruction, instead of aborting it.
  void endGently() { gently_ = true; }

 private:
  NcclLibrary nccl_;
  int cudaDevice_;
  ncclComm_t comm_ = nullptr;
  bool gently_ = false;
};

// The ranks of one epcclCommInitAll may share a thread, so the first to ask creates for all of them.
class NcclFamily {
 public:
  explicit NcclFamily(int ranks) : cudaDevices_(ranks) {}
  void setDevice(int rank, int cudaDevice) { cudaDevices_[rank] = cudaDevice; }

  // Once a rank.
  std::shared_ptr<OwnedNccl> take(int rank, const status::Status& status);

 private:
  std::vector<int> cudaDevices_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<OwnedNccl>> members_;
};

}  // namespace epccl::nccl
