#include "gpu/runtime/call_chain.h"

#include <algorithm>
#include <cstdint>

#include "base/error.h"
#include "gpu/runtime/check.h"

namespace epccl::gpu {
namespace {

cudaEvent_t createEvent() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreateWithFlags");
  return event;
}

}  // namespace

void CallChain::DestroyEvent::operator()(cudaEvent_t event) const noexcept {
  warnIfFailed(cudaEventDestroy(event), "cudaEventDestroy");
}

CallChain::CallChain() {
  eager_.event.reset(createEvent());
  for (Tail& tail : captured_) tail.event.reset(createEvent());
}

CallChain::Position CallChain::follow(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  Id capture = 0;
  check(cudaStreamGetCaptureInfo(stream, &status, &capture), "querying the stream");
  if (status == cudaStreamCaptureStatusInvalidated) {
    fail(ncclInvalidUsage, "stream is in a capture that an earlier error has invalidated");
  }

  // A wait within one stream is left out: it costs time, and in a graph an edge that spoils a straight line.
  Position position{&eager_, 0};
  bool knownStream = true;
  if (status == cudaStreamCaptureStatusNone) {
    // Not the handle, which CUDA reuses while a destroyed stream's work still runs.
    check(cudaStreamGetId(stream, &position.stream), "cudaStreamGetId");
  } else {
    // cudaStreamGetId is not allowed under capture, and this handle names another stream in each thread.
    position = {&tailOfCapture(capture), reinterpret_cast<uintptr_t>(stream)};
    knownStream = stream != cudaStreamPerThread;
  }
  const Tail& tail = *position.tail;
  if (tail.recorded && !(knownStream && tail.stream == position.stream)) {
    check(cudaStreamWaitEvent(stream, tail.event.get(), 0), "ordering the call after the previous one");
  }
  return position;
}

CallChain::Tail& CallChain::tailOfCapture(Id capture) {
  const auto found = std::find_if(captured_.begin(), captured_.end() - 1,
                                  [&](const Tail& tail) { return tail.capture == capture; });
  std::rotate(captured_.begin(), found, found + 1);
  Tail& tail = captured_.front();
  if (tail.capture != capture) tail.recorded = false;
  tail.capture = capture;
  return tail;
}

// At once, not when the next call brings another stream: by then this one may be capturing, or gone.
void CallChain::record(const Position& position, cudaStream_t stream) {
  check(cudaEventRecord(position.tail->event.get(), stream), "cudaEventRecord");
  position.tail->recorded = true;
  position.tail->stream = position.stream;
}

void CallChain::awaitEagerCalls() {
  check(cudaEventSynchronize(eager_.event.get()), "waiting for the communicator's calls");
}

}  // namespace epccl::gpu
