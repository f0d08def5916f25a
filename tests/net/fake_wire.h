// The inside of the verbs stand-in: its objects, and how a request gets from one queue pair to another.
#pragma once

#include <deque>
#include <mutex>

#include "net/fake_verbs.h"

namespace epccl::fake_verbs {

using Clock = std::chrono::steady_clock;  // which all processes share
using Lock = std::lock_guard<std::mutex>;

constexpr std::chrono::milliseconds kAtOnce{0};
// "Receiver not ready" is retried without end, so it stands for any "not yet".
constexpr ibv_wc_status kNotYet = IBV_WC_RNR_RETRY_EXC_ERR;

struct Device : ibv_device {
  int nic;
};
struct Context : ibv_context {
  int nic;
};
struct Channel : ibv_comp_channel {
  ibv_cq* queue;
};
struct Queue : ibv_cq {
  std::deque<ibv_wc> completions;
  bool armed;
};
struct Region : ibv_mr {
  unsigned access;
};
struct Work {
  ibv_send_wr request;
  ibv_sge local;
  std::string inlined;
  Clock::time_point posted;         // with its jitter
  ibv_wc_status carried = kNotYet;  // to another process
};
struct Pair : ibv_qp {
  ibv_qp_attr path;
  ibv_qp_cap limits;
  uint32_t ece;
  std::deque<Work> sends;
  std::deque<std::pair<Clock::time_point, ibv_wc>> acks;
  std::deque<std::pair<uint64_t, ibv_sge>> receives;
};

struct HiddenWrite {
  int nic;
  uint32_t key;
  void* place;
  std::string bytes;
};

// A request as it travels, without its bytes.
struct Packet {
  Packet() = default;
  Packet(const Pair& from, const Work& work);

  int nic;
  ibv_qp_attr path;
  ibv_send_wr request;
  uint32_t length;
  Clock::time_point posted;
};

extern std::mutex mutex;  // of all below, and of the objects
extern Fabric fabric;
extern std::map<uint32_t, Region*> regions;
extern std::map<uint32_t, Pair*> pairs;
extern std::vector<HiddenWrite> hidden;

int nicOf(const ibv_context* context);
int readGid(int nic, uint32_t index, ibv_gid_entry& entry);
Clock::time_point nowWithJitter();

// A pair's number holds its process's.
constexpr int kProcessShift = 20;
constexpr uint32_t processOf(uint32_t pairNumber) { return pairNumber >> kProcessShift; }

// Where the request's bytes lie, or nothing if their key is wrong.
std::optional<void*> bytesOf(const Pair& pair, Work& work);
// In the target's process. `bytes` is read, or by an RDMA read written.
ibv_wc_status deliver(const Packet& packet, void* bytes);
ibv_wc_status arrive(Pair& to, const ibv_send_wr& work, void* bytes, uint32_t length);
// Sends and acknowledges what is due.
void advance(Pair& pair);

}  // namespace epccl::fake_verbs
