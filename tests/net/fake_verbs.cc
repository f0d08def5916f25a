#include "net/fake_verbs.h"

#include <endian.h>
#include <fcntl.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <thread>
#include <utility>

#include "net/fake_couriers.h"
#include "net/fake_wire.h"

namespace epccl::fake_verbs {

std::mutex mutex;
Fabric fabric;
std::map<uint32_t, Region*> regions;
std::map<uint32_t, Pair*> pairs;
std::vector<HiddenWrite> hidden;

namespace {

// Holds each NIC's sysfs folder, whose `device` leads to a PCI function.
struct Sysfs {
  Sysfs() {
    if (mkdtemp(folder.data()) == nullptr) std::abort();
  }
  ~Sysfs() { std::filesystem::remove_all(folder); }

  std::string describe(const std::string& name, const Nic& nic) const {
    const std::filesystem::path own = folder + "/" + name;
    std::filesystem::remove_all(own);
    std::filesystem::create_directories(own / "ports/1");
    std::ofstream(own / "ports/1/rate") << nic.gigabits << " Gb/sec\n";
    if (!nic.dataDirectPath.empty()) std::filesystem::create_directories(own / nic.dataDirectPath);
    if (nic.pciPath.empty()) return own;
    std::filesystem::create_directories(folder + "/" + nic.pciPath);
    std::filesystem::create_symlink(folder + "/" + nic.pciPath, own / "device");
    return own;
  }

  std::string folder = "/tmp/fake-verbs-XXXXXX";
};

std::deque<Device> devices;
std::vector<Context*> contexts;
uint32_t latestNumber = 0;
std::string registrations;
Counts counts;
Fabric (*firstFabric)() = nullptr;

// Last, so that they end before what they use.
std::jthread wire;  // delivers what was delayed
std::optional<Couriers> couriers;

int postSend(ibv_qp* qp, ibv_send_wr* request, ibv_send_wr** /*refused*/) {
  const Lock lock(mutex);
  auto& pair = *static_cast<Pair*>(qp);
  for (++counts.doorbells; request != nullptr; request = request->next) {
    Work work{*request, request->num_sge != 0 ? *request->sg_list : ibv_sge{}, {}, nowWithJitter()};
    if (pair.sends.size() == pair.limits.max_send_wr) return ENOMEM;
    if ((request->send_flags & IBV_SEND_INLINE) != 0) {
      if (work.local.length > pair.limits.max_inline_data) return EINVAL;
      work.inlined.assign(reinterpret_cast<char*>(work.local.addr), work.local.length);
    }
    ++counts.requests;
    counts.signalled += (request->send_flags & IBV_SEND_SIGNALED) != 0;
    counts.bytesOfNic[nicOf(pair.context)] += work.local.length;
    if (request->opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
      counts.largestWithImmediate = std::max<size_t>(counts.largestWithImmediate, work.local.length);
    pair.sends.push_back(std::move(work));
  }
  advance(pair);
  return 0;
}

int postReceive(ibv_qp* qp, ibv_recv_wr* request, ibv_recv_wr** /*refused*/) {
  const Lock lock(mutex);
  auto& pair = *static_cast<Pair*>(qp);
  for (; request != nullptr; request = request->next) {
    if (pair.receives.size() == pair.limits.max_recv_wr) return ENOMEM;
    pair.receives.emplace_back(request->wr_id, request->num_sge != 0 ? *request->sg_list : ibv_sge{});
  }
  if (const auto peer = pairs.find(pair.path.dest_qp_num); peer != pairs.end()) advance(*peer->second);
  return 0;
}

int pollQueue(ibv_cq* cq, int most, ibv_wc* found) {
  const Lock lock(mutex);
  std::deque<ibv_wc>& completions = static_cast<Queue*>(cq)->completions;
  int count = 0;
  for (; count < most && !completions.empty(); completions.pop_front()) found[count++] = completions.front();
  return count;
}

int arm(ibv_cq* cq, int /*solicitedOnly*/) {
  const Lock lock(mutex);
  static_cast<Queue*>(cq)->armed = true;
  return 0;
}

ibv_mr* registerMemory(ibv_pd* pd, uint64_t address, size_t bytes, unsigned access, char way, int error) {
  registrations += way;
  errno = bytes > fabric.nics[nicOf(pd->context)].largestRegion ? ENOMEM : error;
  if (errno != 0) return nullptr;
  const uint32_t key = ++latestNumber;
  return regions[key] =
             new Region{{pd->context, pd, reinterpret_cast<void*>(address), bytes, 0, key, key}, access};
}

int takeEvent(int fd) {
  eventfd_t count = 0;
  return eventfd_read(fd, &count);
}

template <class Object>
int destroy(Object* object) {
  delete object;
  return 0;
}

}  // namespace

Fabric Fabric::of(int nics) {
  Fabric made;
  for (int nic = 1; nic <= nics; ++nic) made.nics.push_back({{{0, "::ffff:10.0.0." + std::to_string(nic)}}});
  return made;
}

void install(const Fabric& wanted) {
  static const Sysfs sysfs;
  wire = {};
  couriers.reset();
  const Lock lock(mutex);
  fabric = wanted;
  registrations.clear();
  counts = {};
  devices.assign(fabric.nics.size(), {});
  for (int nic = 0; Device & device : devices) {
    device.nic = nic++;
    device.transport_type = fabric.nics[device.nic].transport;
    std::snprintf(device.name, sizeof device.name, "fake%d", device.nic);
    sysfs.describe(device.name, fabric.nics[device.nic])
        .copy(device.ibdev_path, sizeof device.ibdev_path - 1);
  }
  if (!fabric.folder.empty()) couriers.emplace(fabric.folder);
  if (fabric.delays.empty() && fabric.ackDelays.empty() && !fabric.writeDelay && !fabric.readDelay &&
      fabric.jitter == kAtOnce)
    return;
  wire = std::jthread([](const std::stop_token& stop) {
    for (; !stop.stop_requested(); usleep(200)) {
      const Lock moving(mutex);
      for (const auto& [number, pair] : pairs) advance(*pair);
    }
  });
}

void installOnFirstUse(Fabric (*make)()) { firstFabric = make; }

void change(const std::function<void(Fabric&)>& edit) {
  const Lock lock(mutex);
  const Fabric before = fabric;
  edit(fabric);
  for (const Context* context : contexts) {
    if (before.nics[context->nic].gids != fabric.nics[context->nic].gids) eventfd_write(context->async_fd, 1);
  }
}

Counts takeCounts() {
  const Lock lock(mutex);
  return std::exchange(counts, {});
}

std::string takeRegistrations() {
  const Lock lock(mutex);
  return std::exchange(registrations, {});
}

bool inject(uint32_t pairNumber, const ibv_send_wr& work, std::string_view payload) {
  const Lock lock(mutex);
  return arrive(*pairs.at(pairNumber), work, const_cast<char*>(payload.data()), payload.size()) ==
         IBV_WC_SUCCESS;
}

}  // namespace epccl::fake_verbs

using namespace epccl::fake_verbs;

// The peer-memory module shows itself by files in /sys.
int access(const char* path, int mode) noexcept {
  if (std::strstr(path, "/nvidia_peermem/") == nullptr && std::strstr(path, "/memory_peers/") == nullptr) {
    return faccessat(AT_FDCWD, path, mode, 0);
  }
  const Lock lock(mutex);
  if (fabric.peerMemory) return 0;
  errno = ENOENT;
  return -1;
}

ibv_device** ibv_get_device_list(int* count) {
  static std::once_flag first;
  if (firstFabric != nullptr) std::call_once(first, [] { install(firstFabric()); });
  *count = static_cast<int>(devices.size());
  auto** list = new ibv_device* [devices.size() + 1] {};
  for (Device& device : devices) list[device.nic] = &device;
  return list;
}
void ibv_free_device_list(ibv_device** list) { delete[] list; }

ibv_context* ibv_open_device(ibv_device* device) {
  const Lock lock(mutex);
  return contexts.emplace_back(new Context{
      {.device = device,
       .ops = {.poll_cq = pollQueue, .req_notify_cq = arm, .post_send = postSend, .post_recv = postReceive},
       .async_fd = eventfd(0, EFD_CLOEXEC)},
      static_cast<Device*>(device)->nic});
}
int ibv_close_device(ibv_context* context) {
  const Lock lock(mutex);
  close(context->async_fd);
  std::erase(contexts, context);
  return destroy(static_cast<Context*>(context));
}

int ibv_query_device(ibv_context* context, ibv_device_attr* limits) {
  const Lock lock(mutex);
  *limits = {.sys_image_guid = htobe64(fabric.nics[nicOf(context)].systemGuid),
             .vendor_id = fabric.nics[nicOf(context)].ece.vendor_id,
             .max_qp_wr = 64,
             .max_cqe = 1 << 16,
             .atomic_cap = IBV_ATOMIC_HCA,
             .phys_port_cnt = 1};
  return 0;
}
// The header declares it with an opaque type that no caller passes.
int queryPort(ibv_context* context, uint8_t port, ibv_port_attr* state) asm("ibv_query_port");
int queryPort(ibv_context* context, uint8_t /*port*/, ibv_port_attr* state) {
  const Lock lock(mutex);
  const Nic& nic = fabric.nics[nicOf(context)];
  *state = {.state = IBV_PORT_ACTIVE,
            .active_mtu = nic.mtu,
            .gid_tbl_len = 16,
            .max_msg_sz = 1 << 30,
            .lid = static_cast<uint16_t>(nicOf(context) + 1),
            .active_width = 2,  // four lanes, of 25, 50 or at most 100 Gb/s
            .active_speed = static_cast<uint8_t>(std::min(nic.gigabits, 400) / 100 * 32),
            .link_layer =
                static_cast<uint8_t>(nic.infiniBand ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET)};
  return 0;
}

int _ibv_query_gid_ex(ibv_context* context, uint32_t /*port*/, uint32_t index, ibv_gid_entry* entry,
                      uint32_t /*flags*/, size_t /*entryBytes*/) {
  const Lock lock(mutex);
  return readGid(nicOf(context), index, *entry);
}
ssize_t _ibv_query_gid_table(ibv_context* context, ibv_gid_entry* entries, size_t /*most*/,
                             uint32_t /*flags*/, size_t /*entryBytes*/) {
  const Lock lock(mutex);
  ssize_t count = 0;
  for (const auto& [index, address] : fabric.nics[nicOf(context)].gids) {
    if (const int error = readGid(nicOf(context), index, entries[count++])) return -error;
  }
  return count;
}

int ibv_get_async_event(ibv_context* context, ibv_async_event* event) {
  *event = {.element = {.port_num = 1}, .event_type = IBV_EVENT_GID_CHANGE};
  return takeEvent(context->async_fd);
}
void ibv_ack_async_event(ibv_async_event* /*event*/) {}

ibv_pd* ibv_alloc_pd(ibv_context* context) { return new ibv_pd{context}; }
int ibv_dealloc_pd(ibv_pd* pd) { return destroy(pd); }

ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* /*data*/, size_t bytes, uint64_t address, unsigned access) {
  const Lock lock(mutex);
  return registerMemory(pd, address, bytes, access, 'A', 0);
}
ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* pd, uint64_t /*offset*/, size_t bytes, uint64_t address, int fd,
                          int access) {
  const Lock lock(mutex);
  const int error = fabric.nics[nicOf(pd->context)].dmaBufError;
  return registerMemory(pd, address, bytes, access, 'D', fd < 0 && error != EOPNOTSUPP ? EBADF : error);
}
// libmlx5's. A path is relative to /sys.
extern "C" int mlx5dv_get_data_direct_sysfs_path(ibv_context* context, char* path, size_t room) {
  const Lock lock(mutex);
  const std::string& own = fabric.nics[nicOf(context)].dataDirectPath;
  std::snprintf(path, room, "/..%s/%s", context->device->ibdev_path, own.c_str());
  return own.empty() ? ENODEV : 0;
}
extern "C" ibv_mr* mlx5dv_reg_dmabuf_mr(ibv_pd* pd, uint64_t /*offset*/, size_t bytes, uint64_t address,
                                        int fd, int access, int vendorAccess) {
  const Lock lock(mutex);
  const Nic& nic = fabric.nics[nicOf(pd->context)];
  const bool isValid = fd >= 0 && vendorAccess == 1 && !nic.dataDirectPath.empty();
  return registerMemory(pd, address, bytes, access, 'X', isValid ? nic.dmaBufError : EINVAL);
}
int ibv_dereg_mr(ibv_mr* region) {
  const Lock lock(mutex);
  regions.erase(region->lkey);
  std::erase_if(hidden, [&](const HiddenWrite& write) { return write.key == region->lkey; });
  return destroy(static_cast<Region*>(region));
}

ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
  return new Channel{{context, eventfd(0, EFD_CLOEXEC)}};
}
int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
  close(channel->fd);
  return destroy(static_cast<Channel*>(channel));
}
int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** queue, void** /*context*/) {
  *queue = static_cast<Channel*>(channel)->queue;
  return takeEvent(channel->fd);
}
void ibv_ack_cq_events(ibv_cq* /*queue*/, unsigned /*count*/) {}

ibv_cq* ibv_create_cq(ibv_context* context, int entries, void* owner, ibv_comp_channel* channel,
                      int /*vector*/) {
  auto* queue = new Queue{{.context = context, .channel = channel, .cq_context = owner, .cqe = entries}};
  if (channel != nullptr) static_cast<Channel*>(channel)->queue = queue;
  return queue;
}
int ibv_destroy_cq(ibv_cq* queue) { return destroy(static_cast<Queue*>(queue)); }

ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* wanted) {
  const Lock lock(mutex);
  const uint32_t number = couriers ? couriers->pairNumber(++latestNumber) : ++latestNumber;
  wanted->cap.max_inline_data =
      std::min(wanted->cap.max_inline_data, fabric.nics[nicOf(pd->context)].mostInline);
  return pairs[number] = new Pair{{.context = pd->context,
                                   .pd = pd,
                                   .send_cq = wanted->send_cq,
                                   .recv_cq = wanted->recv_cq,
                                   .qp_num = number},
                                  {},
                                  wanted->cap};
}
int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* attributes, int /*mask*/) {
  const Lock lock(mutex);
  auto& pair = *static_cast<Pair*>(qp);
  if (attributes->qp_state == IBV_QPS_RTR) {
    if (int& timeouts = fabric.nics[nicOf(pair.context)].routeTimeouts; timeouts > 0 && timeouts-- > 0)
      return ETIMEDOUT;
    pair.path = *attributes;
    counts.eceOfRoutedPairs.push_back(pair.ece);
  }
  pair.state = attributes->qp_state;
  return 0;
}
int ibv_query_ece(ibv_qp* qp, ibv_ece* ece) {
  const Lock lock(mutex);
  *ece = fabric.nics[nicOf(qp->context)].ece;
  if (qp->state >= IBV_QPS_RTR) ece->options = static_cast<Pair*>(qp)->ece;
  return ece->vendor_id != 0 ? 0 : EOPNOTSUPP;
}
int ibv_set_ece(ibv_qp* qp, ibv_ece* ece) {
  const Lock lock(mutex);
  const ibv_ece& own = fabric.nics[nicOf(qp->context)].ece;
  if (qp->state >= IBV_QPS_RTR || ece->vendor_id != own.vendor_id) return EINVAL;
  static_cast<Pair*>(qp)->ece = ece->options & own.options;
  return 0;
}
int ibv_destroy_qp(ibv_qp* pair) {
  const Lock lock(mutex);
  pairs.erase(pair->qp_num);
  return destroy(static_cast<Pair*>(pair));
}

const char* ibv_wc_status_str(ibv_wc_status /*status*/) { return "a work request failed"; }
const char* ibv_event_type_str(ibv_event_type /*event*/) { return "GID table change"; }
int ibv_fork_init() { return 0; }
