// Cases for the tests of main.cc, in tests/scripts.
#include <gtest/gtest.h>

#include <cstdlib>

namespace {

TEST(Unlisted, Passes) { SUCCEED(); }
TEST(Unlisted, Skips) { GTEST_SKIP() << "for no good reason"; }
TEST(Unlisted, DISABLED_IsNeverRun) { FAIL(); }
TEST(GpuEngine, HasNoGpu) { GTEST_SKIP() << "there is no GPU"; }
TEST(GpuEngine, HasAnotherReason) { GTEST_SKIP() << "for no good reason"; }

struct WholeProgram : testing::Environment {
  void SetUp() override {
    if (std::getenv("SKIP_EVERYTHING") != nullptr) GTEST_SKIP() << "for no good reason";
  }
};
[[maybe_unused]] auto* const kWholeProgram = testing::AddGlobalTestEnvironment(new WholeProgram);

}  // namespace
