#include "net/verbs/queue_pair.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "base/settings.h"

namespace epccl::net::verbs {
namespace {

constexpr uint8_t kMostRetries = 7;  // For a receiver that is not ready, 7 means without end.
constexpr size_t kLongestChain = 32;

ibv_ah_attr pathBetween(const Port& port, const ConnectionInfo& local, const ConnectionInfo& remote) {
  ibv_ah_attr path{};
  path.dlid = remote.lid;
  path.sl = local.serviceLevel;
  path.port_num = port.number;
  const bool sameSubnet = local.gid.subnet() == remote.gid.subnet();
  if (!sameSubnet && remote.gid.floatingLid() != 0) path.dlid = remote.gid.floatingLid();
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
    : port_(port),
      idBase_(uint64_t{shape.index} << 32U),
      depth_(shape.sendDepth),
      readDepth_(shape.readDepth),
      places_(std::bit_ceil(shape.sendDepth)) {
  chain_.reserve(2);  // The plugin's longest, so that its posting never allocates.
  // Devices do not report how much they take inline; they refuse what is too much, or grant less.
  for (const uint32_t inlineBytes : {kMostInlineBytes, 64U, 0U}) {
    ibv_qp_init_attr wanted{.qp_context = context,
                            .send_cq = completions,
                            .recv_cq = completions,
                            .cap = {shape.sendDepth, shape.receiveDepth, 1, 1, inlineBytes},
                            .qp_type = IBV_QPT_RC};
    pair_.reset(ibv().createQp(port.adapter->domain(), &wanted));
    inlineBytes_ = std::min(inlineBytes, wanted.cap.max_inline_data);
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

// On RoCE, routing looks up a neighbour, which may time out while all ranks connect at once.
void QueuePair::modify(ibv_qp_attr& attributes, int mask, const std::string& what,
                       const WhileRetrying& whileRetrying) {
  constexpr int kMostAttempts = 35;
  constexpr std::chrono::milliseconds kPause{20};
  for (int attempt = 1;; ++attempt) {
    errno = ibv().modifyQp(pair_.get(), &attributes, mask | IBV_QP_STATE);
    if (errno == 0) return;
    if (errno != ETIMEDOUT || attempt == kMostAttempts) port_.adapter->failTo(what);
    logInfo("{}: attempt {} to {} timed out", port_.name(), attempt, what);
    if (whileRetrying) whileRetrying("trying to " + what);
    std::this_thread::sleep_for(attempt * kPause);
  }
}

Ece QueuePair::ece() const {
  ibv_ece found{};
  const bool hasIt = ibv().queryEce != nullptr && settings::flag("EPCCL_IB_ECE_ENABLE") &&
                     ibv().queryEce(pair_.get(), &found) == 0;
  return hasIt ? Ece{found.vendor_id, found.options} : Ece{};
}

void QueuePair::connect(const ConnectionInfo& local, const ConnectionInfo& remote, uint32_t remoteNumber,
                        const Retries& retries, const WhileRetrying& whileRetrying) {
  const bool isLoop = &local == &remote;
  if (!isLoop && local.ece.vendor != 0 && local.ece.vendor == remote.ece.vendor) {
    ibv_ece theirs{remote.ece.vendor, remote.ece.options, 0};
    errno = ibv().setEce(pair_.get(), &theirs);
    if (errno != 0 && errno != EOPNOTSUPP)
      port_.adapter->failTo("take the peer's ECE options (see EPCCL_IB_ECE_ENABLE)");
  }

  constexpr uint8_t kNotReadyPause = 12;  // 0.64 ms
  ibv_qp_attr attributes{};
  attributes.qp_state = IBV_QPS_RTR;
  attributes.ah_attr = pathBetween(port_, local, remote);
  attributes.path_mtu = static_cast<ibv_mtu>(std::min(local.mtu, remote.mtu));
  attributes.dest_qp_num = remoteNumber;
  attributes.rq_psn = remote.firstPacket;
  attributes.max_dest_rd_atomic = readDepth_;
  attributes.min_rnr_timer = kNotReadyPause;
  const std::string what =
      fmt::format("route from GID {} to GID {} (check routing, or set EPCCL_IB_GID_INDEX)",
                  local.gid.toString(), remote.gid.toString());
  modify(attributes,
         IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
             IBV_QP_MIN_RNR_TIMER,
         what, whileRetrying);

  attributes.qp_state = IBV_QPS_RTS;
  attributes.timeout = retries.timeout;
  attributes.retry_cnt = retries.count;
  attributes.rnr_retry = kMostRetries;
  attributes.sq_psn = local.firstPacket;
  attributes.max_rd_atomic = readDepth_;
  modify(attributes,
         IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
         "start a queue pair");
}

void QueuePair::add(const Request& request) {
  placeOf(posted_++) = {request.unfinished, request.local.length};
  chain_.push_back(request);
}

bool QueuePair::ringDoorbell(bool signalLast) {
  chain_.back().signal |= signalLast;
  uint64_t number = posted_ - chain_.size();
  for (std::span<Request> rest = chain_; !rest.empty();) {
    std::array<ibv_send_wr, kLongestChain> works;  // Only what these opcodes read is set.
    const size_t count = std::min(rest.size(), works.size());
    for (size_t index = 0; index < count; ++index) {
      Request& request = rest[index];
      // Only a completion frees places, so one is due at least every half queue.
      if (++number; request.signal || (number - signalled_) * 2 >= depth_) signalled_ = number;
      const uint32_t bytes = request.local.length;
      ibv_send_wr& work = works[index];
      work.wr_id = idBase_ | static_cast<uint32_t>(number);
      work.next = index + 1 < count ? &works[index + 1] : nullptr;
      work.sg_list = &request.local;
      work.num_sge = bytes != 0 ? 1 : 0;
      work.opcode = request.opcode;
      work.send_flags = (signalled_ == number ? IBV_SEND_SIGNALED : 0) |
                        (request.mayInline && bytes != 0 && bytes <= inlineBytes_ ? IBV_SEND_INLINE : 0);
      work.imm_data = request.immediate;
      if (request.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        work.wr.atomic = {request.remoteAddress, request.addend, 0, request.remoteKey};
      } else {
        work.wr.rdma = {request.remoteAddress, request.remoteKey};
      }
    }
    ibv_send_wr* refused = nullptr;
    if (const int error = ibv_post_send(pair_.get(), works.data(), &refused); error != 0) {
      chain_.clear();
      fail(ncclSystemError, "{}: cannot post a send: {}", port_.name(), errnoText(error));
    }
    rest = rest.subspan(count);
  }
  chain_.clear();
  return true;
}

QueuePair::Load QueuePair::retire(uint64_t workId) {
  Load done{};
  while (static_cast<uint32_t>(retired_) != static_cast<uint32_t>(workId)) {
    const Place& place = placeOf(retired_++);
    if (place.unfinished != nullptr) --*place.unfinished;
    done += {1, place.bytes};
  }
  return done;
}

void QueuePair::postReceives(uint32_t count) {
  while (count > 0) {
    std::array<ibv_recv_wr, kLongestChain> works;  // Only the first `length` are set.
    const auto length = std::min<uint32_t>(count, works.size());
    for (uint32_t index = 0; index < length; ++index)
      works[index] = {.wr_id = idBase_, .next = index + 1 < length ? &works[index + 1] : nullptr};
    postReceiveChain(works.data());
    count -= length;
  }
}

void QueuePair::postReceive(ibv_sge buffer) {
  ibv_recv_wr work{.wr_id = idBase_, .sg_list = &buffer, .num_sge = 1};
  postReceiveChain(&work);
}

void QueuePair::postReceiveChain(ibv_recv_wr* first) {
  ibv_recv_wr* refused = nullptr;
  if (const int error = ibv_post_recv(pair_.get(), first, &refused); error != 0) {
    fail(ncclSystemError, "{}: cannot post a receive: {}", port_.name(), errnoText(error));
  }
}

}  // namespace epccl::net::verbs
