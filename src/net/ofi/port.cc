#include "net/ofi/port.h"

#include <rdma/fi_cm.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>

#include "base/error.h"
#include "base/random.h"

namespace epccl::net::ofi {
namespace {

constexpr size_t kCompletions = 32768;

// Their NICs need no connections and no interrupts.
bool isOffloaded(const fi_info& nic) {
  const std::string_view provider = nic.fabric_attr->prov_name;
  return provider == "efa" || provider == "cxi";
}

template <class Object, class Open>
void openInto(const Port& port, Owned<Object>& owner, std::string_view what, Open open) {
  Object* opened = nullptr;
  port.check(open(&opened), what);
  owner.reset(opened);
}

}  // namespace

Port::Port(fi_info& nic, bool reachesGpu)
    : nic_(nic),
      nextKey_(randomValue<uint32_t>() >> 1),  // Strays of an older endpoint then miss.
      timer_(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK)),
      events_(epoll_create1(EPOLL_CLOEXEC)) {
  if (reachesGpu && (nic.caps & FI_HMEM) == 0) check(-FI_EOPNOTSUPP, "reach GPU memory");
  epoll_event event{.events = EPOLLIN};
  if (!timer_ || !events_ || epoll_ctl(events_.get(), EPOLL_CTL_ADD, timer_.get(), &event) != 0)
    failErrno("cannot open an event descriptor (the limit is `ulimit -n`)");
  fi_av_attr table{.type = FI_AV_TABLE};
  openInto(*this, fabric_, "open its fabric",
           [&](auto out) { return Library::get().openFabric(nic.fabric_attr, out, nullptr); });
  openInto(*this, domain_, "open its domain",
           [&](auto out) { return fi_domain(fabric_.get(), &nic, out, nullptr); });
  openInto(*this, addresses_, "open an address vector",
           [&](auto out) { return fi_av_open(domain_.get(), &table, out, nullptr); });
  openCompletionQueue();
  openInto(*this, endpoint_, "open an endpoint",
           [&](auto out) { return fi_endpoint(domain_.get(), &nic, out, nullptr); });
  check(fi_ep_bind(endpoint(), &addresses_->fid, 0), "bind an address vector");
  check(fi_ep_bind(endpoint(), &completions_->fid, FI_TRANSMIT | FI_RECV), "bind a completion queue");

  // A flush must pass through the NIC. Providers without a path through shared memory do not know the option.
  const bool no = false;
  if (Library::get().version >= kVersionForDmaBufs)
    (void)fi_setopt(&endpoint_->fid, FI_OPT_ENDPOINT, kOptionSharedMemoryPermitted, &no, sizeof no);
  if (reachesGpu) {
    check(fi_setopt(&endpoint_->fid, FI_OPT_ENDPOINT, kOptionCudaPermitted, &no, sizeof no),
          "reach GPU memory without calling CUDA (it may need GDRCopy)");
  }
  check(fi_enable(endpoint()), "enable an endpoint");
}

// Regions that are bound to an endpoint must be closed before it, and others after it.
Port::~Port() {
  if ((nic_.domain_attr->mr_mode & FI_MR_ENDPOINT) != 0) registrations_.clear();
}

void Port::openCompletionQueue() {
  canWait_ = !isOffloaded(nic_);
  fi_cq_attr shape{
      .size = kCompletions, .format = FI_CQ_FORMAT_DATA, .wait_obj = canWait_ ? FI_WAIT_FD : FI_WAIT_NONE};
  openInto(*this, completions_, "open a completion queue",
           [&](auto out) { return fi_cq_open(domain_.get(), &shape, out, nullptr); });
  if (!canWait_) return;
  int descriptor = -1;
  epoll_event event{.events = EPOLLIN};
  check(fi_control(&completions_->fid, FI_GETWAIT, &descriptor), "wait for completions");
  if (epoll_ctl(events_.get(), EPOLL_CTL_ADD, descriptor, &event) != 0) failErrno("epoll_ctl");
}

void Port::check(ssize_t result, std::string_view what) const {
  if (result == 0) return;
  fail(ncclSystemError, "{}: libfabric's {} provider cannot {}: {}; FI_LOG_LEVEL=warn may say why",
       nic_.domain_attr->name, nic_.fabric_attr->prov_name, what,
       Library::get().errorText(static_cast<int>(-result)));
}

Port::Name Port::name() const {
  Name name{};
  size_t bytes = name.size();
  check(fi_getname(&endpoint_->fid, name.data(), &bytes), "name its endpoint");
  return name;
}

fi_addr_t Port::insert(const Name& name) {
  fi_addr_t address = FI_ADDR_NOTAVAIL;
  const int inserted = fi_av_insert(addresses_.get(), name.data(), 1, &address, 0, nullptr);
  check(inserted == 1 ? 0 : inserted < 0 ? inserted : -FI_EADDRNOTAVAIL, "take a peer's address");
  return address;
}

void Port::disconnect(fi_addr_t peer) {
  if (!isOffloaded(nic_)) check(fi_av_remove(addresses_.get(), &peer, 1, 0), "drop a peer's address");
}

Registration& Port::registerMemory(const Memory& memory, uint64_t access) {
  const iovec range{memory.data, memory.bytes};
  const DmaBuf dmaBuf{memory.dmaBuf, memory.dmaBufOffset, memory.bytes,
                      static_cast<char*>(memory.data) - memory.dmaBufOffset};
  struct {
    fi_mr_attr known;
    std::array<uint64_t, 8> later;  // Fields that newer versions read.
  } wanted{};
  wanted.known.iov_count = 1;
  wanted.known.access = access;
  wanted.known.requested_key = nextKey_++;
  wanted.known.iface = memory.onGpu ? FI_HMEM_CUDA : FI_HMEM_SYSTEM;
  wanted.known.device.cuda = memory.onGpu ? memory.gpu : 0;

  Registration made;
  openInto(*this, made.region,
           fmt::format("register {} bytes of {} memory (see `ulimit -l`)", memory.bytes,
                       memory.onGpu ? "GPU" : "host"),
           [&](auto out) {
             wanted.known.mr_iov = reinterpret_cast<const iovec*>(&dmaBuf);
             const bool byDmaBuf = memory.dmaBuf >= 0 && Library::get().version >= kVersionForDmaBufs;
             if (byDmaBuf && fi_mr_regattr(domain_.get(), &wanted.known, kRegistersDmaBuf, out) == 0)
               return 0;
             wanted.known.mr_iov = &range;
             return fi_mr_regattr(domain_.get(), &wanted.known, 0, out);
           });
  const int mode = nic_.domain_attr->mr_mode;
  if ((mode & FI_MR_ENDPOINT) != 0) {
    check(fi_mr_bind(made.region.get(), &endpoint_->fid, 0), "bind memory to an endpoint");
    check(fi_mr_enable(made.region.get()), "enable memory");
  }
  made.descriptor = fi_mr_desc(made.region.get());
  made.key = fi_mr_key(made.region.get());
  made.address = (mode & FI_MR_VIRT_ADDR) != 0 ? reinterpret_cast<uintptr_t>(memory.data) : 0;
  return registrations_.emplace_back(std::move(made));
}

int Port::prepareToSleep() {
  constexpr long kLongestSleepNs = 1'000'000;
  fid* queue = &completions_->fid;
  const bool hasWork = canWait_ && fi_trywait(fabric_.get(), &queue, 1) != FI_SUCCESS;
  const itimerspec once{.it_value = {0, hasWork ? 1 : kLongestSleepNs}};
  if (timerfd_settime(timer_.get(), 0, &once, nullptr) != 0) failErrno("timerfd_settime");
  return events_.get();
}

}  // namespace epccl::net::ofi
