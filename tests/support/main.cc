#include <fnmatch.h>
#include <gtest/gtest.h>

#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <string>

namespace {

bool namesACase(const std::string& pattern) {
  const testing::UnitTest& tests = *testing::UnitTest::GetInstance();
  for (int suite = 0; suite < tests.total_test_suite_count(); ++suite) {
    const testing::TestSuite& cases = *tests.GetTestSuite(suite);
    for (int index = 0; index < cases.total_test_count(); ++index) {
      const std::string name = std::string(cases.name()) + "." + cases.GetTestInfo(index)->name();
      if (fnmatch(pattern.c_str(), name.c_str(), 0) == 0) return true;
    }
  }
  return false;
}

// GoogleTest passes what it does not run, so a renamed case would drop out of a list unseen.
bool everyPatternNamesACase(const std::string& filter) {
  std::istringstream patterns(filter.substr(0, filter.find('-')));
  for (std::string pattern; std::getline(patterns, pattern, ':');) {
    if (namesACase(pattern)) continue;
    std::fprintf(stderr, "no case matches '%s' in --gtest_filter\n", pattern.c_str());
    return false;
  }
  return true;
}

}  // namespace

int main(int argc, char** argv) {
  // A hardware queue for each stream, or one rank's kernel could be queued behind a peer's that waits for it.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
  setenv("EPCCL_SOCKET_IFNAME", "lo", 0);
  setenv("EPCCL_DEBUG", "none", 0);  // many errors here are meant; a failure prints its own
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  testing::InitGoogleTest(&argc, argv);
  if (!everyPatternNamesACase(GTEST_FLAG_GET(filter))) return EXIT_FAILURE;

  return RUN_ALL_TESTS();
}
