// Runs GoogleTest's cases so that none drops out unseen: through a stale filter, a skip or a DISABLED_ name.
#include <fnmatch.h>
#include <gtest/gtest.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <sstream>
#include <string>

namespace {

constexpr int kAllSkipped = 77;  // as ctest's SKIP_RETURN_CODE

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

bool maySkip(std::string test, const testing::TestResult& result) {
  std::string message;
  for (int index = 0; index < result.total_part_count(); ++index) {
    if (const auto& part = result.GetTestPartResult(index); part.skipped()) message += part.message();
  }
  const std::filesystem::path self = std::filesystem::read_symlink("/proc/self/exe");
  std::string program = self;
  std::string list = self.parent_path() / "allowed-skips";
  char* arguments[] = {list.data(), test.data(), message.data(), program.data(), nullptr};
  pid_t process = 0;
  if (posix_spawn(&process, list.c_str(), nullptr, nullptr, arguments, environ) != 0) {
    std::fprintf(stderr, "cannot run %s\n", list.c_str());
    return false;
  }
  int status = -1;
  while (waitpid(process, &status, 0) < 0 && errno == EINTR) continue;
  return status == 0;
}

// It hears of a case's end before the printer does, so ctest never sees an unlisted skip as a skip.
class SkipGuard : public testing::EmptyTestEventListener {
  void OnTestEnd(const testing::TestInfo& test) override {
    if (!test.result()->Skipped()) return;
    const std::string name = std::string(test.test_suite_name()) + "." + test.name();
    if (!maySkip(name, *test.result())) ADD_FAILURE() << "this skip is not allowed";
  }
};

}  // namespace

int main(int argc, char** argv) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  testing::InitGoogleTest(&argc, argv);
  if (!everyPatternNamesACase(GTEST_FLAG_GET(filter))) return EXIT_FAILURE;
  testing::UnitTest& tests = *testing::UnitTest::GetInstance();
  tests.listeners().Append(new SkipGuard);

  if (RUN_ALL_TESTS() != 0) return EXIT_FAILURE;
  if (GTEST_FLAG_GET(list_tests)) return EXIT_SUCCESS;
  if (tests.reportable_disabled_test_count() != 0 || tests.ad_hoc_test_result().Skipped()) {
    std::fprintf(stderr, "FAILED: a case is disabled, or the whole program was skipped\n");
    return EXIT_FAILURE;
  }
  return tests.skipped_test_count() != 0 && tests.successful_test_count() == 0 ? kAllSkipped : EXIT_SUCCESS;
}
