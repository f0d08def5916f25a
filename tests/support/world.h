// Runs a test's body on several ranks of one communicator, on either engine.
//
//   EPCCL_TEST_REQUIRE_GPU=1   GPU tests fail without a GPU, instead of being skipped
//   EPCCL_TEST_GPUS=n          the ranks take that many GPUs in turn, instead of sharing the first
//   EPCCL_TEST_TIMEOUT=s       the communicator's time-out, for slow tools such as compute-sanitizer
//   EPCCL_TEST_SMALL=1         far fewer steps, and no huge cases
//   EPCCL_TEST_NODES=2x4       splits the ranks into nodes (nodes.h); a test of another size gets the nearest
//   EPCCL_TEST_DIRECT=1        plans route directly between nodes
//   EPCCL_TEST_GPUDIRECT=1     the link rings must lie in GPU memory
//   EPCCL_TEST_KEEP=1          cases hand their communicator on; for those that leave it healthy
//   EPCCL_TEST_NAMESPACE=path  the second of two nodes runs in that network namespace
#pragma once

#include <gtest/gtest.h>

#include <map>

#include "support/rank.h"

// Declares a suite of TEST_P cases, named Cpu/Suite.Case and Gpu/Suite.Case.
#define EPCCL_SUITE_ON(Suite, Prefix, device) INSTANTIATE_TEST_SUITE_P(Prefix, Suite, testing::Values(device))
#define EPCCL_GPU_SUITE(Suite)             \
  using Suite = ::epccl::test::EngineTest; \
  EPCCL_SUITE_ON(Suite, Gpu, epcclDeviceCuda)
#define EPCCL_CPU_SUITE(Suite)             \
  using Suite = ::epccl::test::EngineTest; \
  EPCCL_SUITE_ON(Suite, Cpu, epcclDeviceHost)
#define EPCCL_SUITE(Suite) \
  EPCCL_CPU_SUITE(Suite);  \
  EPCCL_SUITE_ON(Suite, Gpu, epcclDeviceCuda)

namespace epccl::test {

struct World {
  int ranks = 2;
  // Each rank is then this program started again, which runs the test up to its one such run().
  bool processes = false;
  bool slowHost = false;  // the ranks may be busy for long without being hung
  std::map<std::string, std::string> environment;
  int64_t splitTokens = 0;
  int64_t splitRowBytes = 0;
  size_t arenaBytes = 32 << 20;  // for all of a rank's Blocks on the GPU
  std::string nodes;             // as EPCCL_TEST_NODES, which it overrides: "1" is always one node
  bool masking = false;
};

// For a test that works with any number of ranks from 4 up: those of EPCCL_TEST_NODES, or else `usual`.
int ranksOr(int usual);

// `full`, or `few` where each step is slow: under a sanitizer or EPCCL_TEST_SMALL.
int repeats(int full, int few);
bool smallRun();

class EngineTest : public testing::TestWithParam<epcclDevice_t> {
 protected:
  void SetUp() override;
  static bool onGpu() { return GetParam() == epcclDeviceCuda; }
  static epcclConfig_t configFor(const World& world);
  static void run(const World& world, const std::function<void(Rank&)>& body);
};

}  // namespace epccl::test
