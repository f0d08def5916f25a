#include "plugin/one_sided.h"

#include <algorithm>

#include "base/error.h"
#include "plugin/interface/handshake.h"

namespace epccl::plugin {
namespace {

constexpr double kCheckSeconds = 0.05;

}  // namespace

OneSided::OneSided(Device& device, Listener& listener, std::vector<ListenHandle> handles, int rank)
    : team_(listener, std::move(handles), rank) {
  const std::array<uint32_t, 2> ours{Hello::kVersion, static_cast<uint32_t>(device.info().transport)};
  const std::vector all = team_.gather(ours);
  for (int peer = 0; peer < team_.ranks(); ++peer) {
    if (all[peer] == ours) continue;
    fail(ncclInvalidUsage,
         "this rank uses {}, but rank {} on {} uses another transport or version of epccl; run epccl-info on "
         "both",
         nameOf(device.info().transport), peer, team_.addressOf(peer).host());
  }
  carrier_ = device.makeCarrier(team_);
}

// A rank that fails still takes part, so that all fail together.
OneSided::Window* OneSided::addWindow(const Memory& memory, Usage usage) {
  std::unique_lock lock(mutex_);
  Window& window = windows_.emplace_back();
  try {
    std::exception_ptr failure;
    try {
      window.region = carrier_->expose(memory, usage);
    } catch (const Error&) {
      failure = std::current_exception();
    }
    lock.unlock();
    window.parts = team_.gather(failure ? Window::Part{}
                                        : Window::Part{reinterpret_cast<uintptr_t>(memory.data), memory.bytes,
                                                       window.region->remoteKey, 1});
    if (failure) std::rethrow_exception(failure);
    const auto failed = std::ranges::find(window.parts, 0U, &Window::Part::isRegistered);
    if (failed != window.parts.end())
      fail(ncclRemoteError, "rank {} could not register its memory; see its log",
           failed - window.parts.begin());
  } catch (...) {
    if (lock) lock.unlock();
    removeWindow(&window);
    throw;
  }
  return &window;
}

void OneSided::removeWindow(const Window* window) {
  const std::lock_guard lock(mutex_);
  if (lastGotten_ == window) lastGotten_ = nullptr;
  windows_.remove_if([&](const Window& each) { return &each == window; });
}

Place OneSided::placeOf(int64_t rank, Range range, uint64_t bytes, bool isLocal) const {
  if (range.window == nullptr)
    fail(ncclInvalidArgument, "a request for {} bytes names no registered memory", bytes);
  const Window::Part& part = range.window->parts[rank];
  if (range.offset > part.bytes || bytes > part.bytes - range.offset) {
    fail(ncclInvalidArgument, "{} bytes at offset {} lie outside the {} that rank {} has registered", bytes,
         range.offset, part.bytes, rank);
  }
  return {part.address + range.offset, isLocal ? range.window->region->localKey : part.key};
}

int OneSided::checkedRank(int64_t peer) const {
  if (peer < 0 || peer >= team_.ranks())
    fail(ncclInvalidArgument, "there is no rank {}, only {}", peer, team_.ranks());
  return static_cast<int>(peer);
}

// A request that is refused has done nothing.
OneSided::Request* OneSided::put(int64_t rank, Range from, Range to, uint64_t bytes,
                                 const std::optional<Signal>& signal) {
  const int peer = checkedRank(rank);
  std::array<Operation, 2> operations{};
  size_t count = 0;
  if (bytes != 0)
    operations[count++] = {Operation::Kind::kPut, placeOf(team_.rank(), from, bytes, true),
                           placeOf(peer, to, bytes, false), bytes};
  if (signal) {
    const Place word = placeOf(peer, signal->word, sizeof signal->amount, false);
    if (word.address % sizeof signal->amount != 0)
      fail(ncclInvalidArgument, "the signal at offset {} is not aligned to 8 bytes", signal->word.offset);
    operations[count++] = {Operation::Kind::kAdd, {}, word, signal->amount};
  }
  const std::lock_guard lock(mutex_);
  return post(peer, std::span(operations).first(count));
}

OneSided::Request* OneSided::get(int64_t rank, Range from, Range to, uint64_t bytes) {
  const int peer = checkedRank(rank);
  const std::lock_guard lock(mutex_);
  if (bytes == 0) return post(peer, {});
  std::array read{Operation{Operation::Kind::kGet, placeOf(team_.rank(), to, bytes, true),
                            placeOf(peer, from, bytes, false), bytes}};
  if (to.window->region->onGpu) lastGotten_ = to.window;
  return post(peer, read);
}

// The windows lie on one GPU, so one read flushes them all.
OneSided::Request* OneSided::flush() {
  const std::lock_guard lock(mutex_);
  if (lastGotten_ == nullptr) return nullptr;
  std::array read{Operation{Operation::Kind::kFlush, {}, placeOf(team_.rank(), {lastGotten_, 0}, 1, false)}};
  return post(team_.rank(), read);
}

OneSided::Request* OneSided::post(int peer, std::span<Operation> operations) {
  if (failure_) std::rethrow_exception(failure_);
  if (spareRequests_.empty()) spareRequests_.push_back(&requests_.emplace_back());
  Request* request = spareRequests_.back();
  spareRequests_.pop_back();
  request->unfinished = static_cast<uint32_t>(operations.size());
  for (Operation& operation : operations) {
    operation.unfinished = &request->unfinished;
    carrier_->post(peer, operation);
  }
  return request;
}

void OneSided::advance() try {
  if (failure_) return;
  ++round_;
  carrier_->progress();
  if (!nextCheck_.expired()) return;
  nextCheck_ = Deadline::after(kCheckSeconds);
  team_.checkAlive();
} catch (const Error&) {
  failure_ = std::current_exception();
  hasFailed_ = true;
}

// NCCL tests each of its requests between two calls of progress(). So only a repeated test needs to make any.
bool OneSided::test(Request& request) {
  const std::lock_guard lock(mutex_);
  if (request.unfinished != 0 && std::exchange(request.testedIn, round_) == round_) advance();
  if (request.unfinished == 0) {
    spareRequests_.push_back(&request);
  } else if (failure_) {
    std::rethrow_exception(failure_);
  }
  return request.unfinished == 0;
}

void OneSided::progress() {
  const std::lock_guard lock(mutex_);
  if (failure_) return;
  advance();
  if (failure_) std::rethrow_exception(failure_);
}

}  // namespace epccl::plugin
