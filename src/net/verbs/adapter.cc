#include "net/verbs/adapter.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/settings.h"
#include "net/interface/sysfs.h"
#include "net/verbs/data_direct.h"
#include "net/verbs/watcher.h"

namespace epccl::net::verbs {
namespace {

constexpr int kAddressableGids = 256;  // A queue pair names its GID in one byte.

std::optional<Gid> gidIn(const ibv_gid_entry& entry) {
  Gid gid{.index = static_cast<uint8_t>(entry.gid_index)};
  std::memcpy(gid.address.data(), entry.gid.raw, gid.address.size());
  if (entry.gid_type == IBV_GID_TYPE_ROCE_V1) gid.kind = Gid::Kind::kRoceV1;
  if (entry.gid_type == IBV_GID_TYPE_ROCE_V2) gid.kind = Gid::Kind::kRoceV2;
  if (gid.address == Gid().address || entry.gid_index >= kAddressableGids) return std::nullopt;
  return gid;
}

struct Registration {
  std::shared_ptr<Adapter> adapter;
  Owned<ibv_mr> pinned;
  Region region;
};

// Pinning works on whole pages, so covering them all costs nothing and lets neighbours share a region.
Memory wholePages(Memory memory) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t before = reinterpret_cast<uintptr_t>(memory.data) % page;
  memory.data = static_cast<char*>(memory.data) - before;
  memory.bytes = (before + memory.bytes + page - 1) / page * page;
  memory.dmaBufOffset -= memory.dmaBufOffset % page;
  return memory;
}

// A device that can take DMA-BUFs objects to the bad descriptor; one that cannot, to the call.
bool probeDmaBuf(ibv_pd* domain) {
  if (ibv().regDmaBufMr == nullptr) return false;
  const Owned<ibv_mr> none(ibv().regDmaBufMr(domain, 0, 0, 0, -1, 0));
  return errno != EOPNOTSUPP && errno != EPROTONOSUPPORT && errno != ENOTTY;
}

}  // namespace

Adapter::Adapter(ibv_device* device)
    : name_(device->name),
      sysfsPath_(device->ibdev_path),
      pciPath_(pciPathOf(sysfsPath_ + "/device")),
      context_(ibv().openDevice(device)) {
  if (!context_) failErrno("cannot open {} (a container needs /dev/infiniband)", name_);
  errno = ibv().queryDevice(context(), &limits_);
  if (errno != 0) failTo("query the device");
  domain_.reset(ibv().allocPd(context()));
  if (!domain_) failTo("allocate a protection domain");
  takesDmaBuf_ = probeDmaBuf(domain());
  if (takesDmaBuf_) dataDirectPath_ = dataDirectPathOf(domain());
}

void Adapter::failTo(std::string_view what) const {
  const int error = errno;
  rlimit locked{};
  std::string remedy;
  if ((error == ENOMEM || error == EPERM) && getrlimit(RLIMIT_MEMLOCK, &locked) == 0 &&
      locked.rlim_cur != RLIM_INFINITY) {
    remedy = fmt::format(
        "; locked memory is limited to {} bytes in all: raise it with `ulimit -l unlimited`, or for a "
        "container `--ulimit memlock=-1`",
        locked.rlim_cur);
  }
  fail(ncclSystemError, "{}: cannot {}: {}{}", name_, what, errnoText(error), remedy);
}

ibv_port_attr Adapter::queryPort(uint8_t port) const {
  ibv_port_attr attributes{};
  errno = ibv().queryPort(context(), port, &attributes);
  if (errno != 0) failTo("query a port");
  return attributes;
}

std::optional<Gid> Adapter::queryGid(uint8_t port, uint8_t index) const {
  ibv_gid_entry entry{};
  if (ibv().queryGid(context(), port, index, &entry, 0, sizeof entry) != 0) return std::nullopt;
  return gidIn(entry);
}

std::vector<Gid> Adapter::gidTable(uint8_t port) const {
  std::vector<Gid> table;
  std::vector<ibv_gid_entry> entries(kAddressableGids);
  const ssize_t count =
      ibv().queryGidTable(context(), entries.data(), entries.size(), 0, sizeof(ibv_gid_entry));
  for (const ibv_gid_entry& entry :
       std::span(entries.data(), static_cast<size_t>(std::max<ssize_t>(count, 0)))) {
    if (const std::optional<Gid> gid = gidIn(entry); gid && entry.port_num == port) table.push_back(*gid);
  }
  if (count >= 0) return table;

  // One entry that is unreadable, because it belongs to another container, can spoil the query for all.
  const int length = std::min(queryPort(port).gid_tbl_len, kAddressableGids);
  for (int index = 0; index < length; ++index) {
    if (const std::optional<Gid> gid = queryGid(port, static_cast<uint8_t>(index))) table.push_back(*gid);
  }
  return table;
}

Owned<ibv_mr> Adapter::pin(const Memory& memory, unsigned access) const {
  const auto address = reinterpret_cast<uintptr_t>(memory.data);
  const bool byDmaBuf = memory.dmaBuf >= 0 && takesDmaBuf_;
  const bool byAddress = !memory.onGpu || peerMemoryLoaded();  // first, since it sets errno
  if (!byDmaBuf && !byAddress) {
    fail(
        ncclSystemError,
        "{} cannot reach GPU memory: load nvidia-peermem, or use DMA-BUF (Linux 5.12, the open NVIDIA driver "
        "and a NIC that supports it), or stage through the host",
        name_);
  }
  Owned<ibv_mr> pinned;
  if (byDmaBuf && memory.onGpu && !dataDirectPath_.empty()) {
    pinned = pinDataDirect(domain(), memory, access);
  } else if (byDmaBuf) {
    pinned.reset(ibv().regDmaBufMr(domain(), memory.dmaBufOffset, memory.bytes, address, memory.dmaBuf,
                                   static_cast<int>(access)));
  }
  if (!pinned && byAddress) pinned.reset(ibv().regMr(domain(), memory.data, memory.bytes, address, access));
  if (!pinned) {
    const int error = errno;
    const std::string what =
        fmt::format("register {} bytes of {} memory", memory.bytes, memory.onGpu ? "GPU" : "host");
    errno = error;
    failTo(what);
  }
  return pinned;
}

std::shared_ptr<const Region> Adapter::registerMemory(const Memory& memory) {
  if (memory.bytes == 0) return std::make_shared<Region>();
  const Memory pages = wholePages(memory);
  const auto begin = reinterpret_cast<uintptr_t>(pages.data);
  const uintptr_t end = begin + pages.bytes;

  const std::lock_guard lock(mutex_);
  std::erase_if(regions_, [](const auto& region) { return region.expired(); });
  for (const auto& cached : regions_) {
    std::shared_ptr<const Region> region = cached.lock();
    if (region && region->begin <= begin && end <= region->end) return region;
  }

  // Reads serve flush(). Relaxed ordering is safe because a completion is never relaxed, and devices that
  // lack it ignore the flag.
  unsigned access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
  if (settings::integer("EPCCL_IB_PCI_RELAXED_ORDERING") != 0) access |= IBV_ACCESS_RELAXED_ORDERING;
  std::shared_ptr<const Region> region = registerAlone(pages, access);
  regions_.push_back(region);
  return region;
}

std::shared_ptr<const Region> Adapter::registerAlone(const Memory& memory, unsigned access) {
  if (memory.bytes == 0) return std::make_shared<Region>();
  const Memory pages = wholePages(memory);
  const auto begin = reinterpret_cast<uintptr_t>(pages.data);
  auto registration =
      std::make_shared<Registration>(Registration{shared_from_this(), pin(pages, access), {}});
  registration->region = {begin, begin + pages.bytes, registration->pinned->lkey, registration->pinned->rkey,
                          memory.onGpu};
  return {registration, &registration->region};
}

Owned<ibv_cq> Adapter::createCompletionQueue(size_t entries, Watched& watched,
                                             ibv_comp_channel* channel) const {
  Owned<ibv_cq> queue(ibv().createCq(context(), static_cast<int>(entries), &watched, channel, 0));
  if (!queue) failTo("create a completion queue");
  return queue;
}

std::shared_ptr<Watcher> Adapter::watcher() {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<Watcher> running = watcher_.lock();
  if (!running) watcher_ = running = std::make_shared<Watcher>(*this);
  return running;
}

std::string Port::name() const {
  return adapter->limits().phys_port_cnt > 1 ? fmt::format("{}:{}", adapter->name(), number)
                                             : adapter->name();
}

bool peerMemoryLoaded() {
  constexpr std::array kSigns{"/sys/module/nvidia_peermem/version",
                              "/sys/kernel/mm/memory_peers/nv_mem/version",
                              "/sys/kernel/mm/memory_peers/nv_mem_nc/version"};
  return std::any_of(kSigns.begin(), kSigns.end(), [](const char* path) { return access(path, F_OK) == 0; });
}

}  // namespace epccl::net::verbs
