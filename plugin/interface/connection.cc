#include "plugin/interface/connection.h"

#include <unistd.h>

#include "base/error.h"

namespace epccl::plugin {

void Request::start(Connection& owner, size_t buffers) {
  *this = {.connection = &owner, .busy = true, .count = buffers};
}

bool Request::test() {
  if (!busy) fail(ncclInvalidUsage, "a request was tested after it had been reported done");
  if (!complete) connection->advance();
  if (!complete) {
    connection->throwIfFailed();
    return false;
  }
  busy = false;
  return true;
}

void Connection::advance() noexcept {
  if (failure_) return;
  try {
    progress();
  } catch (...) {
    failure_ = std::current_exception();
  }
}

void Connection::throwIfFailed() const {
  if (failure_) std::rethrow_exception(failure_);
}

Request* Sender::send(const Buffer& buffer) {
  throwIfFailed();
  if (buffer.bytes > kLargestMessage) {
    fail(ncclInvalidArgument, "a message of {} bytes is over the limit of {}", buffer.bytes, kLargestMessage);
  }
  Request* request = post(buffer);
  // Starts the message at once; or, if it was declined, notices a peer that will never make room.
  advance();
  if (request == nullptr) throwIfFailed();
  return request;
}

Request* Receiver::receive(std::span<const Buffer> group) {
  throwIfFailed();
  const size_t largest = device().largestGroup();
  if (group.empty() || group.size() > largest) {
    fail(ncclInvalidArgument, "a receive on {} takes 1 to {} buffers, not {}", device().info().name, largest,
         group.size());
  }
  return post(group);
}

Device::Device(std::shared_ptr<net::Device> nic) : nic_(std::move(nic)), cardPath_(info().pciPath) {
  // A virtual machine may be given a later function alone.
  if (!cardPath_.empty()) cardPath_.back() = '0';
  if (access(cardPath_.c_str(), F_OK) != 0) cardPath_ = info().pciPath;
}

void failOversized(const Connection& connection, size_t bytes, size_t room) {
  fail(ncclInvalidUsage,
       "{}, peer {}: a message of {} bytes met a buffer of {}; check that all ranks use the same sizes and "
       "settings",
       connection.device().info().name, connection.peer().host(), bytes, room);
}

}  // namespace epccl::plugin
