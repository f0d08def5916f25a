#include "bootstrap/unique_id.h"

#include <cstring>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "base/error.h"
#include "bootstrap/root.h"

namespace epccl::bootstrap {
namespace {

constexpr uint32_t kMagic = 0x4c435045;       // "EPCL"
constexpr uint32_t kTokenMagic = 0x54435045;  // "EPCT"

// Every release reads this, so fields are only ever added.
struct IdContent {
  uint32_t magic;
  ListenHandle listenHandle;
  Version version;
};
static_assert(sizeof(IdContent) <= sizeof(epcclUniqueId));

class OpenRoots {
 public:
  ~OpenRoots() {
    endWhere([](const BootstrapRoot&) { return true; });
  }

  ListenHandle open(const SocketAddress& address) {
    endWhere([](const BootstrapRoot& root) { return root.ended(); });
    auto root = std::make_unique<BootstrapRoot>(address);
    const std::lock_guard lock(mutex_);
    return roots_.emplace_back(Entry{getpid(), std::move(root)}).root->listenHandle();
  }

  void endWhere(const std::function<bool(const BootstrapRoot&)>& condition) {
    const std::lock_guard lock(mutex_);
    for (Entry& entry : roots_) {
      if (entry.process != getpid()) {
        (void)entry.root.release();  // a forked child has the object, but no thread to join
      } else if (condition(*entry.root)) {
        entry.root.reset();
      }
    }
    std::erase_if(roots_, [](const Entry& entry) { return !entry.root; });
  }

 private:
  struct Entry {
    pid_t process;
    std::unique_ptr<BootstrapRoot> root;
  };
  std::mutex mutex_;
  std::vector<Entry> roots_;
};

OpenRoots& openRoots() {
  static OpenRoots roots;
  return roots;
}

epcclUniqueId packId(const IdContent& content) {
  epcclUniqueId id{};
  std::memcpy(id.internal, &content, sizeof content);
  return id;
}

IdContent unpackId(const epcclUniqueId& id, uint32_t magic, const char* complaint) {
  IdContent content{};
  std::memcpy(static_cast<void*>(&content), id.internal, sizeof content);
  if (content.magic != magic || !content.listenHandle.address.valid())
    fail(ncclInvalidArgument, "{}", complaint);
  return content;
}

}  // namespace

epcclUniqueId makeUniqueId(const SocketAddress& address) {
  return packId({kMagic, openRoots().open(address)});
}
epcclUniqueId makeToken(const ListenHandle& handle, const Version& version) {
  return packId({kTokenMagic, handle, version});
}

// The root compares the versions, so that all ranks hear of a difference.
ListenHandle listenHandleOf(const epcclUniqueId& id) {
  return unpackId(id, kMagic, "id did not come from epcclGetUniqueId; was it broadcast to this rank?")
      .listenHandle;
}

ListenHandle listenHandleOfToken(const epcclUniqueId& token) {
  const IdContent content = unpackId(token, kTokenMagic, "token did not come from epcclCommGetToken");
  if (content.version != Version{}) {
    fail(ncclInvalidUsage,
         "ranks disagree on the epccl version: the token's communicator has {}, this process has {}",
         content.version.toString(), Version{}.toString());
  }
  return content.listenHandle;
}

void retireUniqueId(const ListenHandle& listenHandle) {
  openRoots().endWhere(
      [&](const BootstrapRoot& root) { return root.listenHandle().token == listenHandle.token; });
}

}  // namespace epccl::bootstrap
