#include "net/fake_wire.h"

#include <arpa/inet.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <random>
#include <utility>

namespace epccl::fake_verbs {
namespace {

// A NIC's LID is its number from 1. From another subnet it takes the floating LID in the NIC's GID.
bool hasInfiniBandRoute(const ibv_ah_attr& path, int nic) {
  const uint8_t* gid = path.grh.dgid.raw;
  return path.is_global != 0 ? path.dlid != 0 && path.dlid == (gid[4] << 8 | gid[5]) : path.dlid == nic + 1;
}

// RoCE is routed, so a link-local address leads nowhere.
bool hasRoute(const Packet& from, const Pair& to) {
  const Nic& nic = fabric.nics[nicOf(to.context)];
  if (nic.rail != fabric.nics[from.nic].rail) return false;
  if (nic.infiniBand) return hasInfiniBandRoute(from.path.ah_attr, nicOf(to.context));
  const ibv_global_route& route = from.path.ah_attr.grh;
  ibv_gid_entry entry{};
  if (readGid(from.nic, route.sgid_index, entry) != 0 || route.dgid.raw[0] == 0xfe) return false;
  return std::ranges::any_of(fabric.nics[nicOf(to.context)].gids, [&](const auto& gid) {
    return readGid(nicOf(to.context), gid.first, entry) == 0 &&
           std::memcmp(entry.gid.raw, route.dgid.raw, sizeof route.dgid.raw) == 0;
  });
}

bool permits(const Pair& pair, const ibv_sge& range, unsigned access) {
  if (range.length == 0) return true;
  const auto found = regions.find(range.lkey);
  if (found == regions.end()) return false;
  const Region& region = *found->second;
  const uint64_t offset = range.addr - reinterpret_cast<uintptr_t>(region.addr);
  return region.pd == pair.pd && (region.access & access) == access && offset <= region.length &&
         range.length <= region.length - offset;
}

void complete(ibv_cq* cq, const ibv_wc& completion) {
  auto& queue = *static_cast<Queue*>(cq);
  if (std::ssize(queue.completions) == queue.cqe) std::abort();  // a real one would be lost for good
  queue.completions.push_back(completion);
  if (std::exchange(queue.armed, false)) eventfd_write(queue.channel->fd, 1);
}

// Nothing that reads passes the NIC's earlier writes.
void reveal(int nic) {
  std::erase_if(hidden, [&](const HiddenWrite& write) {
    if (write.nic == nic) fabric.copy(write.place, write.bytes.data(), write.bytes.size());
    return write.nic == nic;
  });
}

// The old value is not given back.
ibv_wc_status add(const Pair& to, const ibv_send_wr& work) {
  uint64_t word = 0;
  if (!permits(to, {work.wr.atomic.remote_addr, sizeof word, work.wr.atomic.rkey}, IBV_ACCESS_REMOTE_ATOMIC))
    return IBV_WC_REM_ACCESS_ERR;
  reveal(nicOf(to.context));
  void* there = reinterpret_cast<void*>(work.wr.atomic.remote_addr);
  fabric.copy(&word, there, sizeof word);
  word += work.wr.atomic.compare_add;
  fabric.copy(there, &word, sizeof word);
  return IBV_WC_SUCCESS;
}

ibv_wc_status transmit(const Pair& from, Work& work) {
  const std::optional<void*> bytes = bytesOf(from, work);
  if (!bytes) return IBV_WC_LOC_PROT_ERR;
  return processOf(from.path.dest_qp_num) == processOf(from.qp_num) ? deliver({from, work}, *bytes)
                                                                    : work.carried;
}

Clock::duration ackDelayOf(const Pair& pair) {
  const auto peer = pairs.find(pair.path.dest_qp_num);
  if (peer == pairs.end()) return kAtOnce;
  const auto delay = fabric.ackDelays.find({nicOf(pair.context), nicOf(peer->second->context)});
  return delay != fabric.ackDelays.end() ? delay->second : kAtOnce;
}

}  // namespace

Packet::Packet(const Pair& from, const Work& work)
    : nic(nicOf(from.context)),
      path(from.path),
      request(work.request),
      length(work.local.length),
      posted(work.posted) {}

int nicOf(const ibv_context* context) { return static_cast<const Context*>(context)->nic; }

int readGid(int nic, uint32_t index, ibv_gid_entry& entry) {
  const auto found = fabric.nics[nic].gids.find(index);
  if (found == fabric.nics[nic].gids.end()) return ENODATA;
  entry = {.gid_index = index,
           .port_num = 1,
           .gid_type = fabric.nics[nic].infiniBand ? IBV_GID_TYPE_IB : IBV_GID_TYPE_ROCE_V2};
  return inet_pton(AF_INET6, found->second.c_str(), entry.gid.raw) == 1 ? 0 : EINVAL;
}

Clock::time_point nowWithJitter() {
  static std::mt19937 dice(1);
  return Clock::now() + fabric.jitter * (dice() % 101) / 100;
}

std::optional<void*> bytesOf(const Pair& pair, Work& work) {
  if (!work.inlined.empty()) return work.inlined.data();
  return permits(pair, work.local, 0) ? std::optional(reinterpret_cast<void*>(work.local.addr))
                                      : std::nullopt;
}

ibv_wc_status arrive(Pair& to, const ibv_send_wr& work, void* bytes, uint32_t length) {
  if (work.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) return add(to, work);
  const bool reads = work.opcode == IBV_WR_RDMA_READ;
  const bool sends = work.opcode == IBV_WR_SEND || work.opcode == IBV_WR_SEND_WITH_IMM;
  const bool consumes = sends || work.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
  if (consumes && to.receives.empty()) return kNotYet;
  const ibv_sge place =
      sends ? to.receives.front().second : ibv_sge{work.wr.rdma.remote_addr, length, work.wr.rdma.rkey};
  const unsigned access = reads   ? IBV_ACCESS_REMOTE_READ
                          : sends ? IBV_ACCESS_LOCAL_WRITE
                                  : IBV_ACCESS_REMOTE_WRITE;
  if (length > place.length || !permits(to, place, access)) return IBV_WC_REM_ACCESS_ERR;
  void* there = reinterpret_cast<void*>(place.addr);
  const int nic = nicOf(to.context);
  if (reads) reveal(nic);
  if (length != 0 && !reads && !sends && fabric.needsFlush && fabric.needsFlush(there, length)) {
    HiddenWrite& write = hidden.emplace_back(HiddenWrite{nic, place.lkey, there, std::string(length, '\0')});
    fabric.copy(write.bytes.data(), bytes, length);
  } else if (length != 0) {
    fabric.copy(reads ? bytes : there, reads ? there : bytes, length);
  }
  if (!consumes) return IBV_WC_SUCCESS;
  ibv_wc completion{.wr_id = to.receives.front().first,
                    .opcode = sends ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM,
                    .byte_len = length};
  completion.imm_data = work.imm_data;
  completion.wc_flags = work.opcode == IBV_WR_SEND ? 0 : IBV_WC_WITH_IMM;
  complete(to.recv_cq, completion);
  to.receives.pop_front();
  return IBV_WC_SUCCESS;
}

ibv_wc_status deliver(const Packet& packet, void* bytes) {
  const auto found = pairs.find(packet.path.dest_qp_num);
  if (found == pairs.end() || !hasRoute(packet, *found->second)) return IBV_WC_RETRY_EXC_ERR;
  Pair& to = *found->second;
  const auto delay = fabric.delays.find({packet.nic, nicOf(to.context)});
  Clock::time_point due = packet.posted + (delay != fabric.delays.end() ? delay->second : kAtOnce);
  if (packet.request.opcode == IBV_WR_RDMA_READ) due += fabric.readDelay.value_or(kAtOnce);
  if (packet.request.opcode <= IBV_WR_RDMA_WRITE_WITH_IMM) due += fabric.writeDelay.value_or(kAtOnce);
  if (Clock::now() < due) return kNotYet;
  const size_t longest = std::min<size_t>(packet.length, 128U << packet.path.path_mtu);
  if (longest > fabric.largestPacket || longest > 128U << fabric.nics[nicOf(to.context)].mtu)
    return IBV_WC_RETRY_EXC_ERR;
  return arrive(to, packet.request, bytes, packet.length);
}

void advance(Pair& pair) {
  for (; !pair.sends.empty(); pair.sends.pop_front()) {
    Work& work = pair.sends.front();
    const ibv_wc_status status = pair.state == IBV_QPS_ERR ? IBV_WC_WR_FLUSH_ERR : transmit(pair, work);
    if (status == kNotYet) break;
    if (status != IBV_WC_SUCCESS) pair.state = IBV_QPS_ERR;
    if (status != IBV_WC_SUCCESS || (work.request.send_flags & IBV_SEND_SIGNALED) != 0) {
      pair.acks.emplace_back(nowWithJitter(),
                             ibv_wc{.wr_id = work.request.wr_id, .status = status, .opcode = IBV_WC_SEND});
    }
  }
  for (; !pair.acks.empty() && Clock::now() >= pair.acks.front().first + ackDelayOf(pair);
       pair.acks.pop_front())
    complete(pair.send_cq, pair.acks.front().second);
}

}  // namespace epccl::fake_verbs
