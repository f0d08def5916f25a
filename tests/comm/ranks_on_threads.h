#pragma once

#include <functional>
#include <future>
#include <string>
#include <vector>

#include "bootstrap/client.h"
#include "bootstrap/root.h"

namespace epccl::test {

inline constexpr double kTimeoutSeconds = 100;

inline std::vector<std::string> onThreads(int count, const std::function<std::string(int)>& body) {
  std::vector<std::future<std::string>> threads;
  for (int index = 0; index < count; ++index) threads.push_back(std::async(std::launch::async, body, index));
  std::vector<std::string> results;
  for (auto& thread : threads) results.push_back(thread.get());
  return results;
}

// What each rank's `body` threw, or "".
inline std::vector<std::string> withBootstrap(int ranks,
                                              const std::function<void(bootstrap::Bootstrap&)>& body) {
  const bootstrap::BootstrapRoot root(SocketAddress::loopback());
  return onThreads(ranks, [&](int rank) -> std::string {
    const status::Status status(rank, kTimeoutSeconds);
    try {
      bootstrap::Bootstrap bootstrap(root.listenHandle(), rank, ranks, status);
      body(bootstrap);
    } catch (const Error& error) {
      return error.what();
    }
    return "";
  });
}

}  // namespace epccl::test
