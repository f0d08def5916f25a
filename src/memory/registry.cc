#include "memory/registry.h"

#include <algorithm>

#include "bootstrap/client.h"

namespace epccl::comm {

void BufferRegistry::unmapFreedBlocks(Bootstrap& rendezvous) {
  std::string held;
  {
    const std::lock_guard lock(mutex_);
    for (const Window& window : windows_) held += window.blocks[rank_] ? '1' : '0';
  }
  const std::vector<std::string> heldBy = rendezvous.gatherBytes(held);

  const std::lock_guard lock(mutex_);
  for (size_t index = held.size(); index-- > 0;) {
    bool anyHeld = false;
    for (size_t owner = 0; owner < heldBy.size(); ++owner) {
      if (heldBy[owner].at(index) == '1') {
        anyHeld = true;
      } else {
        windows_[index].blocks[owner].reset();
      }
    }
    if (!anyHeld) windows_.erase(windows_.begin() + static_cast<ptrdiff_t>(index));
  }
}

void* BufferRegistry::allocate(Bootstrap& rendezvous, const Topology& topology, Allocator& allocator,
                               size_t bytes) {
  unmapFreedBlocks(rendezvous);

  const size_t ranks = rendezvous.ranks();
  Window window;
  std::optional<IpcSocket> mailbox;
  ShareableMemory own;
  rendezvous.together([&] {
    mailbox.emplace();
    if (bytes == 0) return;
    own = allocator.allocateShareable(bytes);
    window.addresses = allocator.allocate(ranks * sizeof(uint64_t));
  });
  void* pointer = own.block ? own.block->data() : nullptr;
  const std::vector<IpcSocket::Address> mailboxes = rendezvous.gather(mailbox->address());
  window.blocks = shareBlocks(rendezvous, *mailbox, mailboxes, topology, allocator, std::move(own));

  std::vector<uint64_t> theirsHere;
  for (const auto& block : window.blocks) {
    theirsHere.push_back(block ? reinterpret_cast<uint64_t>(block->data()) : 0);
  }
  std::vector<uint64_t> oursThere(ranks);
  oursThere[rank_] = theirsHere[rank_];
  mailbox->exchange(rendezvous, mailboxes, theirsHere, -1,
                    [&](const IpcSocket::Letter& letter) { oursThere[letter.sender] = letter.value; });
  rendezvous.together([&] {
    if (bytes != 0) allocator.copy(window.addresses->data(), oursThere.data(), ranks * sizeof(uint64_t));
  });

  const std::lock_guard lock(mutex_);
  windows_.push_back(std::move(window));
  return pointer;
}

void BufferRegistry::free(const void* pointer) {
  const std::lock_guard lock(mutex_);
  const auto window = std::ranges::find_if(windows_, [&](const Window& candidate) {
    return candidate.blocks[rank_] && candidate.blocks[rank_]->data() == pointer;
  });
  if (window == windows_.end()) {
    fail(ncclInvalidArgument, "pointer {} is not a live block from this communicator's epcclMemAlloc",
         pointer);
  }
  window->blocks[rank_].reset();
  window->addresses.reset();
}

void BufferRegistry::clear() {
  const std::lock_guard lock(mutex_);
  windows_.clear();
}

BufferRegistry::Place BufferRegistry::find(const void* pointer) const {
  const std::lock_guard lock(mutex_);
  for (const Window& window : windows_) {
    const Memory* block = window.blocks[rank_].get();
    if (block == nullptr) continue;
    const uint64_t offset = reinterpret_cast<uint64_t>(pointer) - reinterpret_cast<uint64_t>(block->data());
    if (offset < block->bytes()) return {reinterpret_cast<const uint64_t*>(window.addresses->data()), offset};
  }
  return {};
}

}  // namespace epccl::comm
