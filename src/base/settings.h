#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// Settings come from the environment and NCCL's configuration files, read anew at each call: the EPCCL_
// variable, else its NCCL twin, else the default. A blank variable counts as unset. A bad value of an EPCCL_
// variable is an ncclInvalidArgument that names it. NCCL refuses no value, so a twin's is made to do.
namespace epccl::settings {

enum class Kind { kFlag, kInteger, kBytes, kSeconds, kChoice, kText };

struct Setting {
  const char* name;
  const char* ncclTwin;  // Null if there is none.
  Kind kind;
  const char* fallback;
  const char* allowed;  // "LOW..HIGH" for numbers, "a|b" for a choice, otherwise empty.
  const char* help;
  bool saturates = false;  // A twin above the range means the most.
};

// Every setting, from settings_table.cc.
std::span<const Setting> table();

bool flag(std::string_view name);
int64_t integer(std::string_view name);
size_t bytes(std::string_view name);
double seconds(std::string_view name);
std::string choice(std::string_view name);  // In lower case.
std::string text(std::string_view name);

// "VARIABLE=value", naming the variable in force, for messages.
std::string describe(std::string_view name);
bool isSet(std::string_view name);
bool isSetByTwin(std::string_view name);

// Throws for the first bad value, so that it surfaces at start-up and not at first use. Warns, once,
// of each twin that may not mean what it was meant to, and returns those warnings.
std::vector<std::string> checkAll();
// Logs a warning for each EPCCL_ variable that is no setting, and returns how many there are.
int warnOfUnknownNames();

}  // namespace epccl::settings
