#include "net/verbs/queue_pair.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "base/settings.h"

namespace epccl::net::verbs {
namespace {

constexpr uint8_t kMostRetries = 7;  // For a receiver that is not ready, 7 means without end.

ibv_ah_attr pathBetween(const Port& port, const ConnectionInfo& local, const ConnectionInfo& remote) {
  ibv_ah_attr path{};
  path.dlid = remote.lid;
  path.sl = local.serviceLevel;
  path.port_num = port.number;
  const bool sameSubnet = std::memcmp(local.gid.address.data(), remote.gid.address.data(), 8) == 0;
  if (local.gid.kind != Gid::Kind::kInfiniBand || !sameSubnet ||
      (port.adapter->queryPort(port.number).flags & IBV_QPF_GRH_REQUIRED) != 0) {
    path.is_global = 1;
    std::memcpy(path.grh.dgid.raw, remote.gid.address.data(), remote.gid.address.size());
    path.grh.sgid_index = local.gid.index;
    path.grh.hop_limit = UINT8_MAX;
    path.grh.traffic_class = local.trafficClass;
  }
  return path;
}

}  // namespace

Retries Retries::fromSettings() {
  // Job scripts often ask NCCL for more retries than the three bits of the field can hold.
  return {static_cast<uint8_t>(settings::integer("EPCCL_IB_TIMEOUT")),
          static_cast<uint8_t>(std::min<int64_t>(settings::integer("EPCCL_IB_RETRY_CNT"), kMostRetries))};
}

double Retries::seconds() const {
  constexpr double kUnit = 4.096e-6;
  return timeout == 0 ? HUGE_VAL : std::ldexp(kUnit, timeout) * (count + 1);
}

QueuePair::QueuePair(const Port& port, ibv_cq* completions, void* context, const Shape& shape)
    : port_(port), idBase_(uint64_t{shape.index} << 32U), owners_(shape.sendDepth) {
  // Devices do not report how much they take inline; they refuse what is too much.
  for (const uint32_t inlineBytes : {kMostInlineBytes, 64U, 0U}) {
    ibv_qp_init_attr wanted{.qp_context = context,
                            .send_cq = completions,
                            .recv_cq = completions,
                            .cap = {shape.sendDepth, shape.receiveDepth, 1, 1, inlineBytes},
                            .qp_type = IBV_QPT_RC};
    pair_.reset(ibv().createQp(port.adapter->domain(), &wanted));
    inlineBytes_ = inlineBytes;
    if (pair_) break;
  }
  if (!pair_) port.adapter->failTo("create a queue pair");

  ibv_qp_attr attributes{};
  attributes.qp_state = IBV_QPS_INIT;
  attributes.pkey_index = static_cast<uint16_t>(settings::integer("EPCCL_IB_PKEY"));
  attributes.port_num = port.number;
  attributes.qp_access_flags = shape.remoteAccess;
  modify(attributes, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, "initialise a queue pair");
}

void QueuePair::modify(ibv_qp_attr& attributes, int mask, const char* what) {
  errno = ibv().modifyQp(pair_.get(), &attributes, mask | IBV_QP_STATE);
  if (errno != 0) port_.adapter->failTo(what);
}

void QueuePair::connect(const ConnectionInfo& local, const ConnectionInfo& remote, uint32_t remoteNumber,
                        const Retries& retries) {
  constexpr uint8_t kNotReadyPause = 12;  // 0.64 ms
  ibv_qp_attr attributes{};
  attributes.qp_state = IBV_QPS_RTR;
  attributes.ah_attr = pathBetween(port_, local, remote);
  attributes.path_mtu = static_cast<ibv_mtu>(std::min(local.mtu, remote.mtu));
  attributes.dest_qp_num = remoteNumber;
  attributes.rq_psn = remote.firstPacket;
  attributes.max_dest_rd_atomic = 1;
  attributes.min_rnr_timer = kNotReadyPause;
  const std::string what =
      fmt::format("route from GID {} to GID {} (check routing, or set EPCCL_IB_GID_INDEX)",
                  local.gid.toString(), remote.gid.toString());
  modify(attributes,
         IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
             IBV_QP_MIN_RNR_TIMER,
         what.c_str());

  attributes.qp_state = IBV_QPS_RTS;
  attributes.timeout = retries.timeout;
  attributes.retry_cnt = retries.count;
  attributes.rnr_retry = kMostRetries;
  attributes.sq_psn = local.firstPacket;
  attributes.max_rd_atomic = 1;
  modify(attributes,
         IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
         "start a queue pair");
}

void QueuePair::post(ibv_send_wr& work, bool mayInline, bool signal, uint32_t* unfinished) {
  // Only a completion frees places, so one is due at least every half queue.
  signal = signal || (posted_ + 1 - signalled_) * 2 >= owners_.size();
  work.wr_id = idBase_ | static_cast<uint32_t>(posted_ + 1);
  work.send_flags = signal ? IBV_SEND_SIGNALED : 0;
  if (mayInline && work.num_sge != 0 && work.sg_list->length <= inlineBytes_)
    work.send_flags |= IBV_SEND_INLINE;
  ibv_send_wr* refused = nullptr;
  if (const int error = ibv_post_send(pair_.get(), &work, &refused); error != 0) {
    fail(ncclSystemError, "{}: cannot post a send: {}", port_.name(), errnoText(error));
  }
  owners_[posted_++ % owners_.size()] = unfinished;
  if (signal) signalled_ = posted_;
}

void QueuePair::retire(uint64_t workId) {
  while (static_cast<uint32_t>(retired_) != static_cast<uint32_t>(workId)) {
    if (uint32_t* unfinished = owners_[retired_++ % owners_.size()]) --*unfinished;
  }
}

void QueuePair::postReceives(uint32_t count) {
  for (; count > 0; --count) postReceive(nullptr);
}

void QueuePair::postReceive(ibv_sge* buffer) {
  ibv_recv_wr work{.wr_id = idBase_, .sg_list = buffer, .num_sge = buffer != nullptr ? 1 : 0};
  ibv_recv_wr* refused = nullptr;
  if (const int error = ibv_post_recv(pair_.get(), &work, &refused); error != 0) {
    fail(ncclSystemError, "{}: cannot post a receive: {}", port_.name(), errnoText(error));
  }
}

}  // namespace epccl::net::verbs
