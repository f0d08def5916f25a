#include <gtest/gtest.h>

#include <cstdio>
#include <cstdlib>
#include <string>

namespace {

// Before each pass of --gtest_repeat, runs EPCCL_TEST_BEFORE_PASS with the pass's number, from 0.
class PassHook : public testing::EmptyTestEventListener {
  void OnTestIterationStart(const testing::UnitTest& /*tests*/, int pass) override {
    const char* command = std::getenv("EPCCL_TEST_BEFORE_PASS");
    if (command != nullptr && std::system((command + (" " + std::to_string(pass))).c_str()) != 0)
      std::_Exit(EXIT_FAILURE);
  }
};

}  // namespace

int main(int argc, char** argv) {
  // A hardware queue for each stream, or one rank's kernel could be queued behind a peer's that waits for it.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
  setenv("EPCCL_SOCKET_IFNAME", "lo", 0);
  setenv("EPCCL_DEBUG", "none", 0);  // many errors here are meant; a failure prints its own
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  testing::InitGoogleTest(&argc, argv);
  testing::UnitTest::GetInstance()->listeners().Append(new PassHook);
  return RUN_ALL_TESTS();
}
