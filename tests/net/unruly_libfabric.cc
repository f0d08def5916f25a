// A libfabric.so.1 that passes calls on to the real one's tcp provider, but refuses posts, holds them back
// and lets them go in any order. With EPCCL_TEST_PROVIDER it also takes that provider's name and limits:
//
//   efa   32 bits of completion data, which come with their source only if that was asked for; sends of at
//   most
//         8 KiB; descriptors are required, and peers name memory by its address
//   cxi   no completion data with a write; memory is of no use until it is bound to the endpoint and enabled
//
// Both offer GPU memory, which must really be the host's. Whatever breaks a rule ends the process.
#include <dlfcn.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <random>
#include <string_view>
#include <utility>
#include <vector>

#include "net/ofi/library.h"

#define REAL(function) reinterpret_cast<decltype(&function)>(realSymbol(#function))
#define DEMAND(rule) \
  ((rule) ? void() : (std::fputs("libfabric's rule is broken: " #rule "\n", stderr), std::abort()))

namespace {

using namespace epccl::net::ofi;

void* realSymbol(const char* name) {
  static void* const library = dlopen(EPCCL_FABRIC_LIBRARY, RTLD_NOW | RTLD_LOCAL);
  DEMAND(library != nullptr);
  return dlsym(library, name);
}

bool is(std::string_view provider) { return provider == std::getenv("EPCCL_TEST_PROVIDER"); }

// What belongs to one domain, and so to one thread. Each object's context leads here.
struct Domain {
  fi_ops_domain realDomain, domain;
  fi_ops_mr realMemory, memory;
  fi_ops_av realAddresses, addresses;
  fi_ops_cq realQueue, queue;
  fi_ops_msg realMessages, messages;
  fi_ops_rma realRma, rma;
  fi_ops_ep options;
  fi_ops realRegion, region;

  bool wantsSource = false;
  bool mayCallCuda = true;
  int unboundRegions = 0;
  int disabledRegions = 0;
  std::map<uint64_t, fi_addr_t> addressOfPort;
  std::vector<std::pair<fi_addr_t, std::function<ssize_t()>>> held;
  std::mt19937 dice{1};
};

Domain& of(const fid& object) { return *static_cast<Domain*>(object.context); }

template <class Table>
Table& patch(Table*& live, Table& real, Table& ours) {
  real = ours = {};
  std::memcpy(&real, live, std::min(live->size, sizeof real));
  ours = real;
  return *(live = &ours);
}

ssize_t hold(fid_ep* endpoint, fi_addr_t peer, std::function<ssize_t()> post) {
  Domain& domain = of(endpoint->fid);
  DEMAND(domain.unboundRegions == 0 && domain.disabledRegions == 0);
  if (domain.dice() % 4 == 0) return -FI_EAGAIN;
  domain.held.emplace_back(peer, std::move(post));
  return 0;
}

ssize_t sendMessage(fid_ep* endpoint, const fi_msg* message, uint64_t flags) {
  DEMAND(!is("efa") || (message->msg_iov->iov_len <= 8192 && message->desc != nullptr));
  return hold(endpoint, message->addr, [=, copy = *message, bytes = *message->msg_iov]() mutable {
    copy.msg_iov = &bytes;
    copy.desc = nullptr;
    return of(endpoint->fid).realMessages.sendmsg(endpoint, &copy, flags);
  });
}

uint64_t portIn(const void* name) { return static_cast<const sockaddr_in*>(name)->sin_port; }

// With virtual addresses a key holds where its region begins.
constexpr int kKeyBits = 16;
uint64_t offsetFor(uint64_t address, uint64_t key) {
  return is("efa") ? address - (key >> kKeyBits) : address;
}

ssize_t writeMemory(fid_ep* endpoint, const fi_msg_rma* message, uint64_t flags) {
  DEMAND(!is("cxi") || (flags & FI_REMOTE_CQ_DATA) == 0);
  fi_msg_rma copy = *message;
  if (is("efa")) {
    sockaddr_in6 name{};
    size_t bytes = sizeof name;
    DEMAND(message->desc != nullptr && fi_getname(&endpoint->fid, &name, &bytes) == 0);
    copy.data = portIn(&name) << 32 | static_cast<uint32_t>(copy.data);
  }
  return hold(endpoint, copy.addr, [=, from = *message->msg_iov, to = *message->rma_iov]() mutable {
    const fi_rma_iov there{offsetFor(to.addr, to.key), to.len, to.key};
    copy.msg_iov = &from;
    copy.rma_iov = &there;
    copy.desc = nullptr;
    return of(endpoint->fid).realRma.writemsg(endpoint, &copy, flags);
  });
}

ssize_t readMemory(fid_ep* endpoint, void* to, size_t bytes, void* descriptor, fi_addr_t peer,
                   uint64_t address, uint64_t key, void* context) {
  return hold(endpoint, peer, [=] {
    return of(endpoint->fid)
        .realRma.read(endpoint, to, bytes, descriptor, peer, offsetFor(address, key), key, context);
  });
}

ssize_t readQueue(fid_cq* queue, void* entries, size_t most, fi_addr_t* sources) {
  Domain& domain = of(queue->fid);
  std::ranges::shuffle(domain.held, domain.dice);
  std::erase_if(domain.held,
                [&](auto& held) { return domain.dice() % 2 == 0 && held.second() != -FI_EAGAIN; });
  const ssize_t count = domain.realQueue.readfrom(queue, entries, most, nullptr);
  for (ssize_t index = 0; index < count && is("efa"); ++index) {
    fi_cq_data_entry& entry = static_cast<fi_cq_data_entry*>(entries)[index];
    const auto source = domain.addressOfPort.find(entry.data >> 32);
    if (sources != nullptr)
      sources[index] =
          domain.wantsSource && source != domain.addressOfPort.end() ? source->second : FI_ADDR_NOTAVAIL;
    entry.data = static_cast<uint32_t>(entry.data);
  }
  return count;
}

int registerMemory(fid* owner, const fi_mr_attr* wanted, uint64_t flags, fid_mr** region) {
  Domain& domain = of(*owner);
  fi_mr_attr plain = *wanted;
  iovec range{};
  if (flags == kRegistersDmaBuf) {
    const auto& dmaBuf = *reinterpret_cast<const DmaBuf*>(wanted->mr_iov);
    if (fcntl(dmaBuf.fd, F_GETFD) < 0) return -FI_EINVAL;
    range = {static_cast<char*>(dmaBuf.base) + dmaBuf.offset, dmaBuf.bytes};
  } else {
    range = *wanted->mr_iov;
  }
  DEMAND(wanted->iface == FI_HMEM_SYSTEM || (wanted->iface == FI_HMEM_CUDA && !domain.mayCallCuda));
  plain.iface = FI_HMEM_SYSTEM;
  plain.mr_iov = &range;
  plain.context = &domain;
  if (is("efa"))
    plain.requested_key =
        reinterpret_cast<uint64_t>(range.iov_base) << kKeyBits | static_cast<uint16_t>(wanted->requested_key);
  const int result = domain.realMemory.regattr(owner, &plain, 0, region);
  if (result != 0 || !is("cxi")) return result;
  ++domain.unboundRegions;
  ++domain.disabledRegions;
  fi_ops& calls = patch((*region)->fid.ops, domain.realRegion, domain.region);
  calls.bind = [](fid* bound, fid* /*endpoint*/, uint64_t /*flags*/) {
    return --of(*bound).unboundRegions, 0;
  };
  calls.control = [](fid* enabled, int command, void* /*argument*/) {
    DEMAND(command == FI_ENABLE && of(*enabled).unboundRegions == 0);
    return --of(*enabled).disabledRegions, 0;
  };
  return 0;
}

int openAddresses(fid_domain* owner, fi_av_attr* shape, fid_av** table, void* /*context*/) {
  Domain& domain = of(owner->fid);
  if (const int error = domain.realDomain.av_open(owner, shape, table, &domain)) return error;
  (*table)->fid.context = &domain;  // The provider drops it.
  fi_ops_av& calls = patch((*table)->ops, domain.realAddresses, domain.addresses);
  calls.insert = [](fid_av* av, const void* name, size_t count, fi_addr_t* address, uint64_t flags,
                    void* context) {
    const int inserted = of(av->fid).realAddresses.insert(av, name, count, address, flags, context);
    of(av->fid).addressOfPort[portIn(name)] = *address;
    return inserted;
  };
  calls.remove = [](fid_av* av, fi_addr_t* address, size_t count, uint64_t flags) {
    std::erase_if(of(av->fid).held, [&](const auto& held) { return held.first == *address; });
    return of(av->fid).realAddresses.remove(av, address, count, flags);
  };
  return 0;
}

int openQueue(fid_domain* owner, fi_cq_attr* shape, fid_cq** queue, void* /*context*/) {
  Domain& domain = of(owner->fid);
  if (const int error = domain.realDomain.cq_open(owner, shape, queue, &domain)) return error;
  fi_ops_cq& calls = patch((*queue)->ops, domain.realQueue, domain.queue);
  calls.readfrom = readQueue;
  calls.read = [](fid_cq* cq, void* entries, size_t most) { return readQueue(cq, entries, most, nullptr); };
  return 0;
}

// None of these is ever freed.
std::mutex mutex;
auto& domains = *new std::list<Domain>;
auto& originals = *new std::vector<fi_info*>;
fi_ops_fabric realFabric, ourFabric;

// The description that the real library gave, of which `info` is a disguised copy. A spare field holds its
// index.
fi_info* undisguised(const fi_info& info) {
  const std::lock_guard lock(mutex);
  return originals.at(info.domain_attr->max_ep_stx_ctx);
}

int openEndpoint(fid_domain* owner, fi_info* info, fid_ep** endpoint, void* /*context*/) {
  Domain& domain = of(owner->fid);
  domain.wantsSource = (info->caps & FI_SOURCE) != 0;
  if (const int error = domain.realDomain.endpoint(owner, undisguised(*info), endpoint, &domain))
    return error;
  patch((*endpoint)->msg, domain.realMessages, domain.messages).sendmsg = sendMessage;
  patch((*endpoint)->rma, domain.realRma, domain.rma).writemsg = writeMemory;
  domain.rma.read = readMemory;
  fi_ops_ep unused{};
  patch((*endpoint)->ops, unused, domain.options).setopt = [](fid* ep, int /*level*/, int option,
                                                              const void* value, size_t /*bytes*/) {
    if (option != kOptionCudaPermitted) return -FI_ENOPROTOOPT;
    of(*ep).mayCallCuda = *static_cast<const bool*>(value);
    return 0;
  };
  return 0;
}

int openDomain(fid_fabric* fabric, fi_info* info, fid_domain** opened, void* /*context*/) {
  Domain& domain = (std::lock_guard(mutex), domains.emplace_back());
  if (const int error = realFabric.domain(fabric, undisguised(*info), opened, &domain)) return error;
  fi_ops_domain& calls = patch((*opened)->ops, domain.realDomain, domain.domain);
  calls.av_open = openAddresses;
  calls.cq_open = openQueue;
  calls.endpoint = openEndpoint;
  patch((*opened)->mr, domain.realMemory, domain.memory).regattr = registerMemory;
  return 0;
}

void disguise(fi_info& info, uint64_t capabilities) {
  const std::lock_guard lock(mutex);
  originals.push_back(REAL(fi_dupinfo)(&info));
  info.domain_attr->max_ep_stx_ctx = originals.size() - 1;
  if (is("tcp")) return;
  free(std::exchange(info.fabric_attr->prov_name, strdup(is("efa") ? "efa" : "cxi")));
  info.caps = (info.caps & ~FI_SOURCE) | capabilities;
  info.domain_attr->cq_data_size = is("efa") ? 4 : 8;
  info.domain_attr->mr_mode =
      FI_MR_PROV_KEY | FI_MR_ALLOCATED | (is("efa") ? FI_MR_LOCAL | FI_MR_VIRT_ADDR : FI_MR_ENDPOINT);
}

}  // namespace

uint32_t fi_version() { return is("tcp") ? REAL(fi_version)() : FI_VERSION(2, 1); }
fi_info* fi_dupinfo(const fi_info* info) { return REAL(fi_dupinfo)(info); }
void fi_freeinfo(fi_info* info) { REAL(fi_freeinfo)(info); }
const char* fi_strerror(int error) { return REAL(fi_strerror)(error); }

int fi_getinfo(uint32_t version, const char* node, const char* service, uint64_t flags, const fi_info* hints,
               fi_info** list) {
  const char* name = hints->fabric_attr->prov_name;
  const bool offersModes =
      (~hints->domain_attr->mr_mode & (FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ENDPOINT)) == 0;
  if (!is("tcp") && (!offersModes || hints->tx_attr->msg_order != 0 || (name != nullptr && !is(name))))
    return -FI_ENODATA;
  fi_info* plain = fi_dupinfo(hints);
  if (!is("tcp")) {
    free(std::exchange(plain->fabric_attr->prov_name, nullptr));
    plain->caps &= ~(FI_HMEM | FI_SOURCE);
  }
  plain->domain_attr->mr_mode = 0;
  const int result =
      REAL(fi_getinfo)(std::min(version, REAL(fi_version)()), node, service, flags, plain, list);
  fi_freeinfo(plain);
  for (fi_info* info = result == 0 ? *list : nullptr; info != nullptr; info = info->next)
    disguise(*info, hints->caps);
  return result;
}

int fi_fabric(fi_fabric_attr* disguised, fid_fabric** fabric, void* context) {
  const std::lock_guard lock(mutex);
  const auto original = std::ranges::find(originals, std::string_view(disguised->name),
                                          [](const fi_info* info) { return info->fabric_attr->name; });
  if (const int error = REAL(fi_fabric)((*original)->fabric_attr, fabric, context)) return error;
  if (realFabric.size == 0) patch((*fabric)->ops, realFabric, ourFabric).domain = openDomain;
  (*fabric)->ops = &ourFabric;
  return 0;
}
