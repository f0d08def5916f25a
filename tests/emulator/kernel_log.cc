// Shows that the suite runs every kernel. Under EPCCL_TEST_KERNEL_LOG each process reads the library's own
// trace, and leaves a file in that folder for each kernel that it starts.
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string_view>

#include "base/log.h"
#include "gpu/launch/kernel_table.h"

namespace epccl::gpu {
namespace {

const char* const kFolder = std::getenv("EPCCL_TEST_KERNEL_LOG");

void noteKernel(LogLevel /*level*/, const char* message) {
  for (const Kernel& kernel : kKernels) {
    if (std::string_view(message).find(fmt::format(": kernel {} ", kernel.name)) == std::string_view::npos)
      continue;
    std::filesystem::create_directories(kFolder);
    std::ofstream(std::filesystem::path(kFolder) / kernel.name).close();
  }
}

class Tracing : public testing::Environment {
  void SetUp() override {
    if (kFolder == nullptr) return;
    setenv("EPCCL_DEBUG", "trace", 1);
    setLogSink(noteKernel);
  }
};

[[maybe_unused]] auto* const kTracing = testing::AddGlobalTestEnvironment(new Tracing);

TEST(KernelLog, HoldsEveryKernel) {
  ASSERT_NE(kFolder, nullptr) << "run this through ctest, which first runs the cases that write the log";
  for (const Kernel& kernel : kKernels) {
    EXPECT_TRUE(std::filesystem::exists(std::filesystem::path(kFolder) / kernel.name))
        << "no GPU case of tests/api is given " << kernel.name << " on the emulator";
  }
}

}  // namespace
}  // namespace epccl::gpu
