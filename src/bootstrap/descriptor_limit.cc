#include "bootstrap/descriptor_limit.h"

#include <sys/resource.h>

#include <algorithm>

#include "epccl.h"

namespace epccl::bootstrap {

void allowDescriptorsFor(int ranks, int connections) {
  constexpr rlim_t kPerRank = 8;  // should all ranks be threads of this process
  constexpr rlim_t kApplicationShare = 768;
  const rlim_t wanted = kApplicationShare + kPerRank * std::min(ranks, EPCCL_MAX_RANKS) + connections;
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= wanted) return;
  limit.rlim_cur = std::min(wanted, limit.rlim_max);
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace epccl::bootstrap
