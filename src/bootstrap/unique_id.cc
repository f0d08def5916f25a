#include "bootstrap/unique_id.h"

#include <cstring>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "base/error.h"
#include "bootstrap/root.h"

namespace epccl::comm {
namespace {

constexpr uint32_t kMagic = 0x4c435045;  // "EPCL"

struct IdContent {
  uint32_t magic;
  Invitation invitation;
};
static_assert(sizeof(IdContent) <= sizeof(epcclUniqueId));

class OpenHubs {
 public:
  ~OpenHubs() {
    endWhere([](const BootstrapRoot&) { return true; });
  }

  Invitation open(const SocketAddress& address) {
    endWhere([](const BootstrapRoot& hub) { return hub.ended(); });
    auto hub = std::make_unique<BootstrapRoot>(address);
    const std::lock_guard lock(mutex_);
    return hubs_.emplace_back(Entry{getpid(), std::move(hub)}).hub->invitation();
  }

  void endWhere(const std::function<bool(const BootstrapRoot&)>& condition) {
    const std::lock_guard lock(mutex_);
    for (Entry& entry : hubs_) {
      if (entry.process != getpid()) {
        (void)entry.hub.release();  // a forked child has the object, but no thread to join
      } else if (condition(*entry.hub)) {
        entry.hub.reset();
      }
    }
    std::erase_if(hubs_, [](const Entry& entry) { return !entry.hub; });
  }

 private:
  struct Entry {
    pid_t process;
    std::unique_ptr<BootstrapRoot> hub;
  };
  std::mutex mutex_;
  std::vector<Entry> hubs_;
};

OpenHubs& openHubs() {
  static OpenHubs hubs;
  return hubs;
}

}  // namespace

epcclUniqueId makeUniqueId(const SocketAddress& address) {
  const IdContent content{kMagic, openHubs().open(address)};
  epcclUniqueId id{};
  std::memcpy(id.internal, &content, sizeof content);
  return id;
}

Invitation invitationOf(const epcclUniqueId& id) {
  IdContent content{};
  std::memcpy(static_cast<void*>(&content), id.internal, sizeof content);
  if (content.magic != kMagic || !content.invitation.address.valid()) {
    fail(ncclInvalidArgument, "id did not come from epcclGetUniqueId; was it broadcast to this rank?");
  }
  return content.invitation;
}

void retireUniqueId(const Invitation& invitation) {
  openHubs().endWhere([&](const BootstrapRoot& hub) { return hub.invitation().token == invitation.token; });
}

}  // namespace epccl::comm
