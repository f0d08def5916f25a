#pragma once

#include <optional>
#include <span>
#include <vector>

#include "plugin/tcp/cuda_driver.h"

namespace epccl::plugin::tcp {

// Copies between a GPU and pinned memory while kernels wait for the result. It serves one thread at a time.
class Copier {
 public:
  // For the calling thread's GPU.
  explicit Copier(size_t stagingBytes);
  Copier(const Copier&) = delete;
  Copier& operator=(const Copier&) = delete;
  ~Copier();

  [[nodiscard]] std::span<char> staging() const { return staging_; }

  // These two take a part of the staging memory. They join a batch, within which there is no order.
  void download(std::span<char> to, uint64_t from);
  void upload(uint64_t to, std::span<const char> from);
  // Writes 4 or 8 aligned bytes in one piece, behind all that came before.
  void store(uint64_t to, uint64_t value, size_t bytes = sizeof(uint64_t));
  // Starts the batch. What comes later happens behind it.
  void submit();
  // Returns when all has happened.
  void finish();
  // After a failure: waits for what has been started, and starts nothing.
  void drain() noexcept;

 private:
  void allocateStaging(size_t bytes);
  void release() noexcept;
  [[nodiscard]] CUdeviceptr onGpu(const char* staged) const;
  void addToBatch(CUdeviceptr to, CUdeviceptr from, size_t bytes);

  std::shared_ptr<CUctx_st> context_ = ownContext();
  CUstream stream_ = nullptr;
  bool isBusy_ = false;
  std::span<char> staging_;
  std::optional<Mapping> forCpu_;  // Of the staging memory; or neither, if it is plain pinned memory.
  std::optional<Mapping> forGpu_;
  // The batch has copies or stores, never both.
  std::vector<CUdeviceptr> targets_;
  std::vector<CUdeviceptr> sources_;
  std::vector<size_t> sizes_;
  std::vector<CUstreamBatchMemOpParams> stores_;
};

}  // namespace epccl::plugin::tcp
