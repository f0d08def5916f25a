#include "plugin/tcp/connection.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "base/error.h"

namespace epccl::plugin::tcp {
namespace {

// NCCL's kernels poll flags that follow their data inside a payload, and memcpy may store in any order.
void copyInOrder(char* to, const char* from, size_t bytes) {
  using Word = uint64_t;
  for (size_t done = 0; done < bytes;) {
    if (bytes - done >= sizeof(Word) && reinterpret_cast<uintptr_t>(to + done) % sizeof(Word) == 0) {
      Word word = 0;
      std::memcpy(&word, from + done, sizeof word);
      std::atomic_ref(*reinterpret_cast<Word*>(to + done)).store(word, std::memory_order_release);
      done += sizeof word;
    } else {
      std::atomic_ref(to[done]).store(from[done], std::memory_order_release);
      ++done;
    }
  }
}

}  // namespace

Request* SocketSender::post(const Buffer& buffer) {
  Message& next = message(posted_);
  if (next.request.busy) return nullptr;
  next.request.start(*this, 1);
  next.request.sizes[0] = buffer.bytes;
  next.header = {buffer.bytes, buffer.tag, static_cast<uint32_t>(posted_++)};
  next.data = buffer.data;
  return &next.request;
}

void SocketSender::progress() {
  if (finished_ == posted_) return;
  std::array<iovec, 2 * kMostReceives> pieces;  // Only the first `count` are set.
  size_t count = 0;
  size_t skip = sent_;
  const auto add = [&](void* data, size_t bytes) {
    const size_t skipped = std::min(skip, bytes);
    skip -= skipped;
    if (skipped < bytes) pieces[count++] = {static_cast<char*>(data) + skipped, bytes - skipped};
  };
  for (uint64_t sequence = finished_; sequence != posted_; ++sequence) {
    Message& waiting = message(sequence);
    add(&waiting.header, sizeof(Header));
    add(waiting.data, waiting.header.bytes);
  }

  sent_ += socket_.sendSome(std::span(pieces.data(), count));
  while (finished_ != posted_ && sent_ >= sizeof(Header) + message(finished_).header.bytes) {
    Message& finished = message(finished_++);
    sent_ -= sizeof(Header) + finished.header.bytes;
    finished.request.complete = true;
  }
}

Request* SocketReceiver::post(std::span<const Buffer> group) {
  Message& next = messages_[posted_ % messages_.size()];
  if (next.request.busy) return nullptr;
  next.request.start(*this, 1);
  next.buffer = group[0];
  ++posted_;
  return &next.request;
}

bool SocketReceiver::readHeader(Message& message) {
  if (staged() < sizeof(Header)) {
    std::memmove(stage_.data(), stage_.data() + stageBegin_, staged());
    stageEnd_ = staged();
    stageBegin_ = 0;
    stageEnd_ += socket_.receiveSome(stage_.data() + stageEnd_, stage_.size() - stageEnd_);
    if (staged() < sizeof(Header)) return false;
  }
  Header header{};
  std::memcpy(&header, stage_.data() + stageBegin_, sizeof header);
  stageBegin_ += sizeof header;

  if (header.sequence != static_cast<uint32_t>(finished_) || header.bytes > kLargestMessage) {
    fail(ncclRemoteError, "{} sent a malformed message header", peer().toString());
  }
  if (header.tag != message.buffer.tag) {
    fail(ncclInvalidUsage, "{} sent a message with tag {} to a receive with tag {}", peer().host(),
         header.tag, message.buffer.tag);
  }
  if (header.bytes > message.buffer.bytes) failOversized(*this, header.bytes, message.buffer.bytes);
  message.request.sizes[0] = header.bytes;
  received_ = 0;
  return true;
}

bool SocketReceiver::readPayload(Message& message) {
  char* data = static_cast<char*>(message.buffer.data);
  const size_t bytes = message.request.sizes[0];
  if (const size_t ready = std::min(staged(), bytes - received_); ready != 0) {
    copyInOrder(data + received_, stage_.data() + stageBegin_, ready);
    stageBegin_ += ready;
    received_ += ready;
  }
  if (received_ == bytes) return true;

  // The stage is empty. The rest goes straight to its place, and the next header comes along for free.
  const size_t missing = bytes - received_;
  std::array<iovec, 2> pieces{{{data + received_, missing}, {stage_.data(), sizeof(Header)}}};
  const size_t got = socket_.receiveSome(pieces);
  received_ += std::min(got, missing);
  stageBegin_ = 0;
  stageEnd_ = got - std::min(got, missing);
  return received_ == bytes;
}

// At most one message a call: its owner can then pass it on while the next is read.
void SocketReceiver::progress() {
  if (finished_ == posted_) return;
  Message& message = messages_[finished_ % messages_.size()];
  inPayload_ = inPayload_ || readHeader(message);
  if (!inPayload_ || !readPayload(message)) return;
  inPayload_ = false;
  message.request.complete = true;
  ++finished_;
}

}  // namespace epccl::plugin::tcp
