#include "net/ofi/sender.h"

#include <rdma/fi_rma.h>

#include <algorithm>

namespace epccl::net::ofi {
namespace {

// For each peer, so that one that has gone silent cannot fill the provider's queue.
constexpr uint32_t kMostWrites = 32;
constexpr uint32_t kMostSends = 16;

}  // namespace

// Slingshot's provider reports completion data, but by default takes none with a write.
Notice noticeOf(const fi_info& nic) {
  const std::string_view provider = nic.fabric_attr->prov_name;
  if (provider != "cxi" && nic.domain_attr->cq_data_size >= sizeof(uint64_t)) return Notice::kWideData;
  return provider == "efa" && nic.domain_attr->cq_data_size >= sizeof(uint32_t) ? Notice::kDataAndSource
                                                                                : Notice::kMessage;
}

Sender::Sender(Notice notice, int rank, int ranks) : notice_(notice), rank_(rank), lines_(ranks) {}

void Sender::open(Port& port, void* memory, void* descriptor) {
  port_ = &port;
  memory_ = static_cast<char*>(memory);
  descriptor_ = descriptor;
}

void Sender::connect(int peer, fi_addr_t address, const Description& theirs) {
  lines_[peer] = {.isConnected = true,
                  .address = address,
                  .secret = theirs.secret,
                  .memoryAddress = theirs.address,
                  .key = theirs.key};
}

void Sender::disconnect(int peer) {
  for (const Write& write : lines_[peer].puts) --*write.ofMark;
  for (const Message& message : lines_[peer].messages) --*message.ofMark;
  for (Operation& operation : operations_) {
    if (operation.peer == peer && operation.ofMark != nullptr) --*std::exchange(operation.ofMark, nullptr);
  }
  unfinished_ -= lines_[peer].unfinished;
  lines_[peer] = {.isListed = lines_[peer].isListed};
}

void Sender::add(int peer, int unfinished) {
  Line& line = lines_[peer];
  line.unfinished += unfinished;
  unfinished_ += unfinished;
  if (unfinished > 0 && !std::exchange(line.isListed, true)) listed_.push_back(peer);
}

bool Sender::put(int peer, const Put& put) {
  Line& line = lines_[peer];
  if (line.writes == kMostWrites) return false;
  ++line.writes;
  line.puts.push_back({put, marks_.addRequest()});
  add(peer, 1);
  return true;
}

void Sender::sendControl(int peer, std::string_view message) {
  lines_[peer].messages.push_back({FragmentHeader::kControl, marks_.addRequest(), std::string(message)});
  add(peer, 1);
}

// Both stay spare until the provider has taken them.
Sender::Operation& Sender::spareOperation() {
  if (spareOperations_.empty()) spareOperations_.push_back(&operations_.emplace_back());
  return *spareOperations_.back();
}

Sender::Buffer Sender::spareBuffer() {
  if (spareBuffers_.empty()) {
    std::vector<Fragment>& block =
        fragments_.emplace_back(size_t{kMostSends} << std::min<size_t>(fragments_.size(), 5));
    void* descriptor =
        port_->registerMemory({block.data(), std::span(block).size_bytes()}, FI_SEND).descriptor;
    for (Fragment& fragment : block) spareBuffers_.push_back({&fragment, descriptor});
  }
  return spareBuffers_.back();
}

bool Sender::issueFragment(int peer) {
  Line& line = lines_[peer];
  if (line.messages.empty() || line.sends == kMostSends) return false;
  const Message& message = line.messages.front();
  Operation& operation = spareOperation() = {.peer = peer, .buffer = spareBuffer()};
  Fragment& fragment = *operation.buffer.fragment;
  fragment.header = {line.secret,      rank_,
                     message.kind,     line.messagesSent,
                     line.sentOfFirst, static_cast<uint32_t>(message.bytes.size())};
  const size_t bytes = message.bytes.copy(fragment.bytes.data(), fragment.bytes.size(), line.sentOfFirst);
  const iovec whole{&fragment, sizeof fragment.header + bytes};
  const fi_msg send{&whole, &operation.buffer.descriptor, 1, line.address, &operation, 0};
  const ssize_t result = fi_sendmsg(port_->endpoint(), &send, FI_COMPLETION | FI_TRANSMIT_COMPLETE);
  if (result == -FI_EAGAIN) return false;
  port_->check(result, "send");
  spareOperations_.pop_back();
  spareBuffers_.pop_back();
  operation.ofMark = message.ofMark;
  ++line.sends;
  line.sentOfFirst += bytes;
  if (line.sentOfFirst < message.bytes.size()) {
    add(peer, 1);  // The last fragment takes over the message's own count.
    ++*message.ofMark;
    return true;
  }
  line.messages.pop_front();
  line.sentOfFirst = 0;
  ++line.messagesSent;
  return true;
}

bool Sender::issueWrite(int peer) {
  Line& line = lines_[peer];
  if (line.puts.empty()) return false;
  const Put& put = line.puts.front().put;
  Operation& operation = spareOperation() = {.peer = peer, .tag = put.tag};
  const iovec from{memory_ + put.from, put.bytes};
  const fi_rma_iov to{line.memoryAddress + put.to, put.bytes, line.key};
  const uint64_t data = (notice_ == Notice::kWideData ? static_cast<uint64_t>(rank_) << 32 : 0) | put.tag;
  const fi_msg_rma write{&from, &descriptor_, 1, line.address, &to, 1, &operation, data};
  const uint64_t flags =
      notice_ == Notice::kMessage ? FI_DELIVERY_COMPLETE : FI_TRANSMIT_COMPLETE | FI_REMOTE_CQ_DATA;
  const ssize_t result = fi_writemsg(port_->endpoint(), &write, FI_COMPLETION | flags);
  if (result == -FI_EAGAIN) return false;
  port_->check(result, "write");
  spareOperations_.pop_back();
  operation.ofMark = line.puts.front().ofMark;
  line.puts.pop_front();
  return true;
}

bool Sender::issue(const std::function<void(int, const Error&)>& failed) {
  bool moved = false;
  std::erase_if(listed_, [&](int peer) {
    Line& line = lines_[peer];
    try {
      while (issueFragment(peer)) moved = true;
      while (issueWrite(peer)) moved = true;
    } catch (const Error& error) {
      failed(peer, error);
    }
    line.isListed = !line.messages.empty() || !line.puts.empty();
    return !line.isListed;
  });
  return moved;
}

void Sender::complete(Operation& operation) {
  spareOperations_.push_back(&operation);
  const bool isWrite = operation.buffer.fragment == nullptr;
  if (!isWrite) spareBuffers_.push_back(operation.buffer);
  Line& line = lines_[operation.peer];
  if (!line.isConnected) return;
  --(isWrite ? line.writes : line.sends);
  add(operation.peer, -1);
  uint32_t* ofMark = std::exchange(operation.ofMark, nullptr);
  --*ofMark;
  if (!isWrite || notice_ != Notice::kMessage) return;

  // The puts that complete together share a message. One of a single fragment has not begun while it is
  // queued.
  if (line.messages.empty() || line.messages.back().kind != FragmentHeader::kTags ||
      line.messages.back().ofMark != ofMark || line.messages.back().bytes.size() == Fragment::kMostBytes) {
    line.messages.push_back({FragmentHeader::kTags, ofMark});
    ++*ofMark;
    add(operation.peer, 1);
  }
  line.messages.back().bytes.append(reinterpret_cast<const char*>(&operation.tag), sizeof operation.tag);
}

}  // namespace epccl::net::ofi
