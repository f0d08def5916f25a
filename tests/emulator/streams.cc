// Streams, events, capture and graphs. A stream is a thread; so is each node of a running graph.
#include <sys/mman.h>

#include <cstring>
#include <deque>
#include <future>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "emulator/machine.h"

namespace {

using Ancestors = std::set<size_t>;  // nodes, by index
using Done = std::shared_future<void>;

struct Node {
  std::function<void()> work;
  Ancestors ancestors;
};

struct Capture {
  unsigned long long id;
  cudaStream_t origin;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  bool invalidated = false;
  bool ended = false;
  std::vector<Node> nodes;
};

}  // namespace

struct CUstream_st {
  unsigned long long id;
  std::deque<std::packaged_task<void()>> queue;
  bool running = false;  // a thread serves the queue
  Done last;
  std::shared_ptr<Capture> capture;
  Ancestors captured;
};

struct CUevent_st {
  Done done;
  std::shared_ptr<Capture> capture;
  Ancestors captured;
};

struct CUgraph_st {
  std::vector<Node> nodes;
};

struct CUgraphExec_st {
  std::shared_ptr<const CUgraph_st> graph;
  Done last;
};

namespace {

// Never destroyed, since streams may outlive main(). Neither is a stream, so its work outlives its handle.
struct Runtime {
  std::mutex mutex;
  std::deque<CUstream_st> streams{1};  // the first is the default stream, here an ordinary one
  std::set<std::shared_ptr<Capture>> captures;
  unsigned long long nextCapture = 1;
};
Runtime& runtime = *new Runtime;

thread_local cudaStreamCaptureMode threadMode = cudaStreamCaptureModeGlobal;

CUstream_st& resolve(cudaStream_t stream) {
  const bool isDefault = stream == nullptr || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
  return isDefault ? runtime.streams.front() : *stream;
}

void serve(CUstream_st& stream) {
  std::unique_lock lock(runtime.mutex);
  while (!stream.queue.empty()) {
    std::packaged_task<void()> task = std::move(stream.queue.front());
    stream.queue.pop_front();
    lock.unlock();
    task();
    lock.lock();
  }
  stream.running = false;
}

void await(const Done& done) {
  if (done.valid()) done.wait();
}

cudaError_t invalidate(Capture& capture, cudaError_t error) {
  capture.invalidated = true;
  return error;
}

cudaError_t append(CUstream_st& stream, std::function<void()> work) {
  if (stream.capture) {
    if (stream.capture->invalidated) return cudaErrorStreamCaptureInvalidated;
    stream.capture->nodes.push_back({std::move(work), stream.captured});
    stream.captured.insert(stream.capture->nodes.size() - 1);
    return cudaSuccess;
  }
  stream.last = stream.queue.emplace_back(std::move(work)).get_future().share();
  if (!std::exchange(stream.running, true)) std::thread(serve, std::ref(stream)).detach();
  return cudaSuccess;
}

void replay(const CUgraph_st& graph) {
  std::vector<Done> done(graph.nodes.size());
  for (size_t index = 0; index < done.size(); ++index) {
    done[index] = std::async(std::launch::async, [&, index] {
      for (const size_t ancestor : graph.nodes[index].ancestors) await(Done(done[ancestor]));
      graph.nodes[index].work();
    });
  }
  for (const Done& node : done) await(Done(node));
}

// The host waits for, or asks about, a stream or an event.
template <class Object>
cudaError_t observe(const Object& object, Done Object::*member, bool waits) {
  if (const cudaError_t error = epccl::emulator::checkNoCapture()) return error;
  std::unique_lock lock(runtime.mutex);
  if (object.capture) return invalidate(*object.capture, cudaErrorStreamCaptureUnsupported);
  const Done done = object.*member;
  lock.unlock();
  if (waits) await(done);
  const bool ready = !done.valid() || done.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  return ready ? cudaSuccess : cudaErrorNotReady;
}

}  // namespace

namespace epccl::emulator {

cudaError_t enqueue(cudaStream_t stream, std::function<void()> work) {
  const std::lock_guard lock(runtime.mutex);
  return append(resolve(stream), std::move(work));
}

void awaitAllStreams() {
  std::vector<Done> all;
  {
    const std::lock_guard lock(runtime.mutex);
    for (const CUstream_st& stream : runtime.streams) {
      if (stream.running) all.push_back(stream.last);
    }
  }
  for (const Done& done : all) await(done);
}

cudaError_t checkNoCapture() {
  if (threadMode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  const std::lock_guard lock(runtime.mutex);
  for (const auto& capture : runtime.captures) {
    const bool forbids = capture->thread == std::this_thread::get_id()
                             ? capture->mode != cudaStreamCaptureModeRelaxed
                             : capture->mode == cudaStreamCaptureModeGlobal && threadMode == capture->mode;
    if (forbids) return invalidate(*capture, cudaErrorStreamCaptureUnsupported);
  }
  return cudaSuccess;
}

}  // namespace epccl::emulator

using epccl::emulator::enqueue;

// ---- PeerCursors ----

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  const std::lock_guard lock(runtime.mutex);
  *stream = &runtime.streams.emplace_back();
  (*stream)->id = runtime.streams.size();
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t /*stream*/) { return cudaSuccess; }

cudaError_t cudaStreamGetId(cudaStream_t stream, unsigned long long* id) {
  const std::lock_guard lock(runtime.mutex);
  const CUstream_st& state = resolve(stream);
  *id = state.id;
  return state.capture ? invalidate(*state.capture, cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return observe(resolve(stream), &CUstream_st::last, true);
}
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return observe(resolve(stream), &CUstream_st::last, false);
}

cudaError_t cudaDeviceSynchronize() {
  if (const cudaError_t error = epccl::emulator::checkNoCapture()) return error;
  epccl::emulator::awaitAllStreams();
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return enqueue(stream, [=] { function(data); });
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return enqueue(stream, [=] {
    // Shared memory is a file, in which a hole reads as zeros and takes no pages.
    const size_t hole = bytes / epccl::emulator::kPageBytes * epccl::emulator::kPageBytes;
    const size_t done = value == 0 && madvise(to, hole, MADV_REMOVE) == 0 ? hole : 0;
    std::memset(static_cast<std::byte*>(to) + done, value, bytes - done);
  });
}

// A pageable source is read at once, and a pageable destination makes the call wait.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  const auto target = epccl::emulator::findAllocation(to);
  const auto source = epccl::emulator::findAllocation(from);
  if ((target && !target->holds(to, bytes)) || (source && !source->holds(from, bytes))) {
    return cudaErrorInvalidValue;
  }
  const auto* first = static_cast<const std::byte*>(from);
  std::vector<std::byte> staged(first, source ? first : first + bytes);
  const cudaError_t error = enqueue(
      stream, [=, staged = std::move(staged)] { std::memmove(to, source ? first : staged.data(), bytes); });
  return error != cudaSuccess || target ? error : cudaStreamSynchronize(stream);
}

// ---- Events ----

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const std::lock_guard lock(runtime.mutex);
  const CUstream_st& state = resolve(stream);
  *event = {state.last, state.capture, state.captured};
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return observe(*event, &CUevent_st::done, true); }

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const std::lock_guard lock(runtime.mutex);
  CUstream_st& state = resolve(stream);
  if (!event->capture) {
    if (state.capture) return invalidate(*state.capture, cudaErrorStreamCaptureIsolation);
    return append(state, [done = event->done] { await(done); });
  }
  if (event->capture->ended) return cudaErrorInvalidValue;
  if (state.capture && state.capture != event->capture) {
    return invalidate(*state.capture, cudaErrorStreamCaptureMerge);
  }
  state.capture = event->capture;
  state.captured.insert(event->captured.begin(), event->captured.end());
  return cudaSuccess;
}

// ---- Capture and graphs ----

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, threadMode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  if (stream == nullptr || stream == cudaStreamLegacy) return cudaErrorStreamCaptureUnsupported;
  const std::lock_guard lock(runtime.mutex);
  CUstream_st& state = resolve(stream);
  if (state.capture) return cudaErrorIllegalState;
  state.capture =
      std::make_shared<Capture>(Capture{runtime.nextCapture++, stream, mode, std::this_thread::get_id()});
  runtime.captures.insert(state.capture);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const std::lock_guard lock(runtime.mutex);
  *graph = nullptr;
  const std::shared_ptr<Capture> capture = resolve(stream).capture;
  if (!capture) return cudaErrorIllegalState;
  if (capture->origin != stream) return invalidate(*capture, cudaErrorStreamCaptureUnmatched);
  const bool joined = resolve(stream).captured.size() == capture->nodes.size();
  for (CUstream_st& member : runtime.streams) {
    if (member.capture != capture) continue;
    member.capture.reset();
    member.captured.clear();
  }
  capture->ended = true;
  runtime.captures.erase(capture);
  if (capture->invalidated) return cudaErrorStreamCaptureInvalidated;
  if (!joined) return cudaErrorStreamCaptureUnjoined;
  *graph = new CUgraph_st{std::move(capture->nodes)};
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* /*graph*/,
                                     const cudaGraphNode_t** /*dependencies*/,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData** /*edges*/,
#endif
                                     size_t* /*dependencyCount*/) {
  const std::lock_guard lock(runtime.mutex);
  const Capture* const capture = resolve(stream).capture.get();
  *status = cudaStreamCaptureStatusNone;
  if (capture == nullptr) return cudaSuccess;
  *status = capture->invalidated ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  if (id != nullptr) *id = capture->id;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  *executable = new CUgraphExec_st{std::make_shared<CUgraph_st>(*graph)};
  return cudaSuccess;
}

cudaError_t cudaGraphUpload(cudaGraphExec_t /*executable*/, cudaStream_t /*stream*/) { return cudaSuccess; }

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  const std::lock_guard lock(runtime.mutex);
  CUstream_st& state = resolve(stream);
  const cudaError_t error = append(state, [previous = *executable]() mutable {
    await(std::exchange(previous.last, {}));  // launches of one graph never overlap
    replay(*previous.graph);
  });
  executable->last = state.last;
  return error;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}
