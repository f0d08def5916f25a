#include "base/settings.h"

#include <pwd.h>

#include <filesystem>
#include <fstream>

#include "base/helpers.h"
#include "base/log.h"
#include "base/name_filter.h"
#include "base/nccl_conf.h"
#include "base/text.h"

namespace epccl {
namespace {

using testing::AllOf;
using testing::HasSubstr;

TEST(Text, ReadsSizesAsPeopleTypeThem) {
  for (const char* text : {"67108864", "64M", "64m", "64MB", "64MiB", " 64 Mi\r\n", "+65536k", "0.0625G"}) {
    EXPECT_EQ(parseBytes(text), 64 << 20) << text;
  }
  for (const char* text :
       {"", "M", "-1", "1.5", "64X", "64MM", "6 4", "1,024", "1e30", "99999999T", "nan", "inf"}) {
    EXPECT_EQ(parseBytes(text), std::nullopt) << text;
  }
}

TEST(Text, ReadsNumbersTimesAndFlags) {
  for (const char* text : {"106", " 106 ", "+106", "0x6A", "0106"})
    EXPECT_EQ(parseInteger(text), 106) << text;
  for (const char* text : {"", "1.0", "1k", "+-1", "0x-1", "0x", "9223372036854775808"}) {
    EXPECT_EQ(parseInteger(text), std::nullopt) << text;
  }
  for (const char* text : {"90", "90.0", "90s", "1.5 min", "90000MS", "0.025h"})
    EXPECT_EQ(parseSeconds(text), 90) << text;
  for (const char* text : {"", "-1", "0,5", "ten", "1d", "inf"})
    EXPECT_EQ(parseSeconds(text), std::nullopt) << text;
  for (const char* text : {"1", "true", "ON", " Yes "}) EXPECT_EQ(parseFlag(text), true) << text;
  for (const char* text : {"0", "False", "off", "no\n"}) EXPECT_EQ(parseFlag(text), false) << text;
  for (const char* text : {"", "2", "o n"}) EXPECT_EQ(parseFlag(text), std::nullopt) << text;
}

TEST(NameFilter, FollowsNcclsSyntax) {
  const auto admits = [](const char* list, const char* name, int port = 1) {
    return NameFilter(list, "LIST").admits(name, port);
  };
  EXPECT_TRUE(admits("", "mlx5_1"));
  EXPECT_TRUE(admits("mlx5_1", "mlx5_10"));
  EXPECT_FALSE(admits("=mlx5_1", "mlx5_10"));
  EXPECT_FALSE(admits("^mlx4, mlx5,", "mlx5_10"));
  EXPECT_TRUE(admits(" ^=mlx5_1", "mlx5_10"));
  EXPECT_TRUE(admits("mlx5_0:1,mlx5_1:2", "mlx5_1", 2));
  EXPECT_FALSE(admits("mlx5_0:1,mlx5_1:2", "mlx5_1", 1));
  EXPECT_TRUE(admits("mlx5_0::3", "mlx5_0", 2));
  for (const char* list : {"mlx5:x", "mlx5:256", ":1"}) {
    EXPECT_THAT(errorFrom(ncclInvalidArgument, [&] { admits(list, "mlx5"); }),
                AllOf(HasSubstr("LIST"), HasSubstr(list)));
  }
}

TEST(Settings, PreferOursThenTheTwinThenTheDefault) {
  const ScopedVariable ours("EPCCL_IB_TIMEOUT", "18");
  const ScopedVariable twin("NCCL_IB_TIMEOUT", "22");
  EXPECT_EQ(settings::integer("EPCCL_IB_TIMEOUT"), 18);
  ours.set(" ");
  EXPECT_EQ(settings::integer("EPCCL_IB_TIMEOUT"), 22);
  EXPECT_EQ(settings::describe("EPCCL_IB_TIMEOUT"), "NCCL_IB_TIMEOUT=22");
  twin.set(nullptr);
  EXPECT_EQ(settings::integer("EPCCL_IB_TIMEOUT"), 20);
}

TEST(Settings, NameTheVariableThatHoldsABadValue) {
  settings::checkAll();  // The defaults are valid.
  for (const settings::Setting& setting : settings::table()) {
    if (setting.kind == settings::Kind::kText) continue;
    for (const char* value : {"plenty", "-2", "99999999999999"}) {
      const ScopedVariable bad(setting.name, value);
      EXPECT_THAT(errorFrom(ncclInvalidArgument, settings::checkAll),
                  HasSubstr(fmt::format("{}=\"{}\"", setting.name, value)));
    }
  }
}

TEST(Settings, NoValueOfATwinIsRefused) {
  for (const settings::Setting& setting : settings::table()) {
    if (setting.ncclTwin == nullptr) continue;
    const ScopedVariable ours(setting.name, nullptr);
    for (const char* value :
         {"plenty", "-2", "50", "300", "99999999999999999999", "1.5", "7 # why", ":1,a:b"}) {
      const ScopedVariable twin(setting.ncclTwin, value);
      EXPECT_NO_THROW(settings::checkAll()) << setting.ncclTwin << "=" << value;
      if (setting.kind == settings::Kind::kText) {
        EXPECT_NO_THROW(NameFilter::ofSetting(setting.name));
      }
    }
  }
}

TEST(Settings, ATwinMeansWhatItDoesToNcclAndADoubtfulOneIsNamed) {
  const struct {
    const char* twin;
    const char* text;
    const char* meaning;
    bool isDoubtful;
  } cases[] = {{"NCCL_IB_TIMEOUT", "50", "31", false},     {"NCCL_IB_TIMEOUT", "22s", "22", true},
               {"NCCL_IB_TC", "0x6a", "106", false},       {"NCCL_IB_TC", "010", "8", false},
               {"NCCL_IB_TC", "300", "-1", true},          {"NCCL_IB_DISABLE", "2", "1", false},
               {"NCCL_IB_DISABLE", "true", "true", false}, {"NCCL_IB_DISABLE", "never", "0", true}};
  for (const auto& each : cases) {
    const ScopedVariable twin(each.twin, each.text);
    EXPECT_EQ(settings::describe(std::string("EP") + (each.twin + 1)),
              fmt::format("{}={}", each.twin, each.meaning));
    EXPECT_EQ(settings::checkAll().size(), each.isDoubtful ? 1U : 0U) << each.text;
  }
}

TEST(Settings, ComeFromNcclsFilesInNcclsOrder) {
  const std::filesystem::path home = fmt::format("{}home-{}", testing::TempDir(), getpid());
  std::filesystem::create_directory(home);
  std::ofstream(home / ".nccl.conf") << "#NCCL_IB_TC=1\n NCCL_IB_TC=2\nNCCL_IB_TCP=3\nNCCL_IB_TC=106\r\n"
                                        "NCCL_IB_TC=4\nNCCL_IB_HCA==mlx5_0\nEPCCL_IB_SL=5";
  std::ofstream(home / "named") << "NCCL_IB_TC=41\n";
  std::ofstream(home / "system") << "NCCL_IB_TC=7\nNCCL_IB_PKEY=9\n";
  const ScopedVariable named("NCCL_CONF_FILE", "");
  const NcclFiles files{home / ".nccl.conf", home / "system"};
  EXPECT_EQ(configuredValue("NCCL_IB_TC", files), "106");
  EXPECT_EQ(configuredValue("NCCL_IB_PKEY", files), "9");

  named.set(files.user.c_str());
  EXPECT_EQ(settings::integer("EPCCL_IB_TC"), 106);
  EXPECT_EQ(settings::text("EPCCL_IB_HCA"), "=mlx5_0");
  EXPECT_EQ(settings::integer("EPCCL_IB_SL"), 5);

  named.set((home / "named").c_str());
  EXPECT_EQ(settings::integer("EPCCL_IB_TC"), 41);
  EXPECT_FALSE(settings::isSet("EPCCL_IB_SL"));
  EXPECT_EQ(configuredValue("EPCCL_IB_SL", files), std::nullopt);
  const ScopedVariable variable("NCCL_IB_TC", "160");
  EXPECT_EQ(settings::integer("EPCCL_IB_TC"), 160);
  variable.set("");
  EXPECT_EQ(settings::integer("EPCCL_IB_TC"), -1);
  std::filesystem::remove_all(home);
}

TEST(Settings, TheUsersFileIsInHomeOrElseInTheAccountsHome) {
  const std::string folder = fmt::format("{}home-{}", testing::TempDir(), getpid());
  const ScopedVariable home("HOME", folder.c_str());
  std::filesystem::create_directories(folder);
  std::ofstream(folder + "/.nccl.conf") << "NCCL_IB_TC=106\n";
  EXPECT_EQ(NcclFiles::usual().user, folder + "/.nccl.conf");
  std::filesystem::remove_all(folder);
  const passwd* account = getpwuid(getuid());
  EXPECT_EQ(NcclFiles::usual().user, account != nullptr ? fmt::format("{}/.nccl.conf", account->pw_dir) : "");
}

TEST(Settings, RefuseAnUnknownNameOrKindInCode) {
  errorFrom(ncclInternalError, [] { settings::flag("EPCCL_NOTHING"); });
  errorFrom(ncclInternalError, [] { settings::flag("EPCCL_TIMEOUT"); });
}

TEST(Settings, WarnOfUnknownNames) {
  const ScopedVariable level("EPCCL_DEBUG", nullptr);
  const int before = settings::warnOfUnknownNames();
  const ScopedVariable typo("EPCCL_TIMEOUTS", "5");
  const ScopedVariable known("EPCCL_TIMEOUT", "5");
  testing::internal::CaptureStderr();
  EXPECT_EQ(settings::warnOfUnknownNames(), before + 1);
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              HasSubstr("EPCCL WARN EPCCL_TIMEOUTS is not a setting"));
}

std::string rowOf(const settings::Setting& setting) {
  const auto code = [](const char* text) {
    return text == nullptr || *text == 0 ? "" : fmt::format("`{}` ", text);
  };
  std::string values = setting.kind == settings::Kind::kFlag ? "on, off" : "";
  for (const std::string_view choice : split(setting.allowed, '|'))
    (values += values.empty() ? "" : ", ") += choice;
  return fmt::format("| {}| {}| {}| {}| {} |", code(setting.name), code(setting.ncclTwin),
                     code(setting.fallback), values.empty() ? "" : values + " ", setting.help);
}

TEST(Settings, AreAllInTheManual) {
  std::ifstream manual(std::filesystem::read_symlink("/proc/self/exe").parent_path() / "settings.md");
  std::string documented;
  for (std::string line; std::getline(manual, line);) {
    if (line.starts_with("| `EPCCL_")) documented += line + "\n";
  }
  std::string expected;
  for (const settings::Setting& setting : settings::table()) expected += rowOf(setting) + "\n";
  EXPECT_TRUE(documented == expected) << "the table in docs/settings.md should read:\n" << expected;
}

TEST(Log, FollowsTheLevel) {
  for (const auto& [level, lines] :
       {std::pair("NONE", 0), {"version", 0}, {"warn", 1}, {" Info", 2}, {"TRACE", 3}, {"loud", 1}}) {
    const ScopedVariable debug("EPCCL_DEBUG", level);
    testing::internal::CaptureStderr();
    logWarn("{}", 1);
    logInfo("{}", 2);
    logTrace("{}", 3);
    const std::string text = testing::internal::GetCapturedStderr();
    EXPECT_EQ(std::count(text.begin(), text.end(), '\n'), lines) << level;
  }
}

TEST(Log, ShowsTheVersionOnlyOnRequest) {
  for (const auto& [level, shown] :
       {std::pair("none", false), {"Version", true}, {"", false}, {"info", true}}) {
    const ScopedVariable debug("EPCCL_DEBUG", level);
    testing::internal::CaptureStderr();
    logVersion();
    EXPECT_EQ(
        testing::Value(testing::internal::GetCapturedStderr(), testing::ContainsRegex("epccl [0-9]+\\.")),
        shown)
        << level;
  }
}

TEST(Log, GivesASinkEverything) {
  static std::string heard;
  setLogSink([](LogLevel /*level*/, const char* message) { heard = message; });
  logTrace("step {}", 7);
  setLogSink(nullptr);
  EXPECT_EQ(heard, "step 7");
}

}  // namespace
}  // namespace epccl
