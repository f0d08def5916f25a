#include "python/pool.h"

#include <cuda_runtime_api.h>

#include <utility>

#include "python/comm.h"

namespace epccl::python {
namespace {

// A block of epcclMemAlloc. It is freed with its communicator, which it therefore keeps alive.
struct Arena {
  Arena(Comm& comm, size_t wanted) : owner(comm.share()), bytes(wanted) {
    comm.run([&] { return epcclMemAlloc(owner.get(), &data, bytes); }, true);
  }

  std::shared_ptr<epcclComm> owner;
  void* data = nullptr;
  size_t bytes;
};

// PyTorch gives an allocator no context, so the thread that is about to call it leaves the arena here.
thread_local std::unique_ptr<Arena> offered;

// The arenas that are segments of PyTorch's caching allocator. That may outlive this module's statics.
struct Segments {
  std::mutex mutex;
  std::map<void*, std::unique_ptr<Arena>> arenas;
};

Segments& segments() {
  static auto* const kAll = new Segments;
  return *kAll;
}

// The caching allocator splits the arena by itself, and asks again only when that is full.
void* allocateSegment(size_t bytes, int /*device*/, cudaStream_t /*stream*/) {
  void* data = nullptr;
  if (offered && offered->bytes == bytes) {
    data = offered->data;
    const std::lock_guard lock(segments().mutex);
    segments().arenas.emplace(data, std::move(offered));
  } else if (cudaMalloc(&data, bytes) != cudaSuccess) {
    cudaGetLastError();  // PyTorch reports the null pointer
    return nullptr;
  }
  return data;
}

int dropArena(void* arena) {
  delete static_cast<Arena*>(arena);
  return 0;
}

void freeSegment(void* data, size_t /*bytes*/, int device, cudaStream_t /*stream*/) {
  std::unique_lock lock(segments().mutex);
  auto found = segments().arenas.extract(data);
  lock.unlock();
  if (!found) {
    cudaFree(data);
    return;
  }
  int current = device;  // kernels may still use it, which cudaFree would wait for too
  cudaGetDevice(&current);
  cudaSetDevice(device);
  cudaDeviceSynchronize();
  cudaSetDevice(current);
  // Dropping a communicator needs the GIL, which must not be awaited under PyTorch's lock.
  Arena* arena = found.mapped().release();
  if (Py_IsInitialized() != 0) Py_AddPendingCall(dropArena, arena);
}

}  // namespace

void bindPool(nb::module_& module) {
  nb::class_<Arena>(module, "Arena")
      .def(nb::init<Comm&, size_t>())
      .def_prop_ro("address", [](const Arena& arena) { return reinterpret_cast<uintptr_t>(arena.data); })
      .def("offer", [](const Arena& arena) { offered = std::make_unique<Arena>(arena); })
      .def_static("withdraw", [] { offered.reset(); });
  module.attr("SEGMENT_FUNCTIONS") = nb::make_tuple(reinterpret_cast<uintptr_t>(&allocateSegment),
                                                    reinterpret_cast<uintptr_t>(&freeSegment));
}

}  // namespace epccl::python
