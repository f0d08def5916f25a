// What both soaks need for a supervisor and its worker processes, which share one block of memory.
#pragma once

#include <fmt/format.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <csignal>
#include <map>
#include <utility>

#include "base/descriptor.h"
#include "base/text.h"
#include "support/require.h"

namespace epccl::soak {

inline constexpr int kControlDescriptor = 3;

inline void parseFlags(int argc, char** argv, const char* usage,
                       const std::map<std::string_view, int64_t*>& numbers, epcclDevice_t& device) {
  for (int index = 1; index < argc; index += 2) {
    const std::string_view flag = argv[index];
    const std::string_view value = index + 1 < argc ? argv[index + 1] : "";
    if (flag == "--device" && (value == "host" || value == "cuda")) {
      device = value == "cuda" ? epcclDeviceCuda : epcclDeviceHost;
    } else if (numbers.contains(flag) && parseInteger(value).value_or(-1) >= 0) {
      *numbers.at(flag) = *parseInteger(value);
    } else {
      throw test::Failure(fmt::format("cannot use '{} {}'\n{}", flag, value, usage));
    }
  }
}

inline Descriptor makeControlFile(size_t bytes) {
  Descriptor file(memfd_create("soak", MFD_CLOEXEC));
  REQUIRE(file && ftruncate(file.get(), static_cast<off_t>(bytes)) == 0);
  return file;
}

template <class Shared>
Shared& mapControl(int descriptor) {
  void* memory = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  REQUIRE(memory != MAP_FAILED);
  return *static_cast<Shared*>(memory);
}

// A new program rather than a fork, which CUDA and the sanitizers do not survive.
inline pid_t startWorker(const Descriptor& control, int worker, const char* device) {
  const std::string number = std::to_string(worker);
  const char* arguments[] = {"soak", "--worker", number.c_str(), "--device", device, nullptr};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, control.get(), kControlDescriptor);
  pid_t process = 0;
  const int error =
      posix_spawn(&process, "/proc/self/exe", &actions, nullptr, const_cast<char**>(arguments), environ);
  posix_spawn_file_actions_destroy(&actions);
  REQUIRE_EQ(error, 0);
  return process;
}

inline void endWorker(pid_t& process) {
  if (process == 0) return;
  kill(process, SIGKILL);
  waitpid(std::exchange(process, 0), nullptr, 0);
}

}  // namespace epccl::soak
