#pragma once

#include <string>
#include <vector>

namespace epccl::info {

struct Gpu {
  std::string name;
  std::string busId;
  bool gpuDirect = false;
  bool dmaBuf = false;
  bool needsFlush = true;
  std::vector<int> outOfReach;  // The other GPUs whose memory it cannot access.
};

// Asks the CUDA driver, without making a context. Throws if there is no driver or no GPU.
std::vector<Gpu> findGpus();

}  // namespace epccl::info
