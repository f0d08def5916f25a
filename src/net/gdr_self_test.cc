#include "net/gdr_self_test.h"

#include <algorithm>
#include <future>

#include "base/error.h"
#include "base/random.h"
#include "net/interface/rma_endpoint.h"

namespace epccl::net {
namespace {

constexpr double kSelfTestSeconds = 10;
constexpr size_t kHalf = kSelfTestBytes / 2;

struct Echo final : RmaEndpoint::Handler {
  void onPut(int /*peer*/, uint32_t /*tag*/) override { heard = true; }
  void onControl(int /*peer*/, std::string_view /*message*/) override {}
  void onClosed(int /*peer*/, const std::optional<std::string>& /*closeMessage*/,
                const std::string& reason) override {
    throw Error(ncclSystemError, reason);
  }
  bool heard = false;
};

}  // namespace

// Random bytes go from host memory into `memory` and back, between two endpoints on this device.
void gdrSelfTest(Device& device, const Memory& memory,
                 const std::function<void(void* to, const void* from, size_t bytes)>& read) {
  struct alignas(4096) Halves {
    std::array<uint64_t, kHalf / sizeof(uint64_t)> sent;
    std::array<uint64_t, kHalf / sizeof(uint64_t)> returned;
  };
  const auto host = std::make_unique<Halves>();
  std::ranges::generate(host->sent, [word = randomValue<uint64_t>()]() mutable { return ++word; });
  Memory start = memory;
  start.bytes = kSelfTestBytes;
  const std::array endpoints{device.makeRmaEndpoint({0, 2, {1}, {host.get(), kSelfTestBytes}, kHalf}),
                             device.makeRmaEndpoint({1, 2, {0}, start, kHalf, true})};

  const Deadline deadline = Deadline::after(kSelfTestSeconds);
  const std::array listenHandles{endpoints[0]->listenHandle(), endpoints[1]->listenHandle()};
  const auto connect = [&](int end) {
    endpoints[end]->connect(listenHandles, [&](const std::string& doing) { deadline.check(doing); });
  };
  std::future<void> other = std::async(std::launch::async, connect, 0);
  connect(1);
  other.get();

  for (const int end : {0, 1}) {
    if (!endpoints[end]->put(1 - end, {end * kHalf, kHalf, kHalf}))
      fail(ncclInternalError, "an idle endpoint refused a put");
    for (Echo echo; !echo.heard; deadline.check("writing through the NIC")) {
      for (const auto& endpoint : endpoints) endpoint->progress(echo);
    }
  }
  const bool returned = host->returned == host->sent;
  read(host->returned.data(), static_cast<const char*>(memory.data) + kHalf, kHalf);
  if (!returned || host->returned != host->sent) {
    fail(ncclSystemError, "what {} wrote or read there was wrong; check PCIe ACS and the IOMMU",
         device.info().name);
  }
}

}  // namespace epccl::net
