#include "plugin/tcp/copier.h"

#include <utility>

#include "base/error.h"
#include "base/shared_library.h"

// The header's macros turn each name into that of its current version.
#define EPCCL_FUNCTIONS(each)                                                                              \
  each(cuCtxGetCurrent) each(cuCtxPushCurrent) each(cuCtxPopCurrent) each(cuMemHostRegister)               \
      each(cuMemHostUnregister) each(cuMemcpyAsync) each(cuStreamCreateWithPriority) each(cuStreamDestroy) \
          each(cuStreamSynchronize) each(cuThreadExchangeStreamCaptureMode)
#define EPCCL_TEXT(name) #name
#define EPCCL_MEMBER(name) decltype(&::name) name;
#define EPCCL_BIND(name) file->bind(bound.name, EPCCL_TEXT(name));

namespace epccl::plugin::tcp {
namespace {

struct Driver {
  EPCCL_FUNCTIONS(EPCCL_MEMBER)
};

const Driver& driver() {
  static const Driver functions = [] {
    std::string why;
    const std::optional<SharedLibrary> file = SharedLibrary::load("libcuda.so.1", &why);
    if (!file) fail(ncclSystemError, "GPU memory was registered, but {}", why);
    Driver bound{};
    EPCCL_FUNCTIONS(EPCCL_BIND)
    return bound;
  }();
  return functions;
}

void check(CUresult result, const char* what) {
  if (result != CUDA_SUCCESS)
    fail(ncclUnhandledCudaError, "cannot {}: CUDA error {}", what, static_cast<int>(result));
}

}  // namespace

// NCCL's threads have no context, and another thread may be capturing a graph. A failure shows in the calls
// within.
class Copier::Scope {
 public:
  explicit Scope(CUcontext context) : isPushed_(driver().cuCtxPushCurrent(context) == CUDA_SUCCESS) {
    (void)driver().cuThreadExchangeStreamCaptureMode(&mode_);
  }
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope() {
    (void)driver().cuThreadExchangeStreamCaptureMode(&mode_);
    if (isPushed_) (void)driver().cuCtxPopCurrent(nullptr);
  }

 private:
  bool isPushed_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// Streams of the usual priority share hardware queues, where the copies could wait behind a kernel.
Copier::Copier(std::span<char> staging) : staging_(staging.data()) {
  constexpr int kHighest = -100;  // The driver clamps it.
  check(driver().cuCtxGetCurrent(&context_), "find the GPU");
  const Scope scope(context_);
  check(driver().cuStreamCreateWithPriority(&stream_, CU_STREAM_NON_BLOCKING, kHighest), "create a stream");
  const CUresult pinned = driver().cuMemHostRegister(staging.data(), staging.size(), 0);
  if (pinned != CUDA_SUCCESS) (void)driver().cuStreamDestroy(stream_);
  check(pinned, "pin host memory");
}

Copier::~Copier() {
  const Scope scope(context_);
  (void)driver().cuStreamSynchronize(stream_);
  (void)driver().cuStreamDestroy(stream_);
  (void)driver().cuMemHostUnregister(staging_);
}

void Copier::start(void* to, const void* from, size_t bytes) {
  const Scope scope(context_);
  isBusy_ = true;
  check(driver().cuMemcpyAsync(reinterpret_cast<CUdeviceptr>(to), reinterpret_cast<CUdeviceptr>(from), bytes,
                               stream_),
        "copy GPU memory");
}

void Copier::finish() {
  if (!std::exchange(isBusy_, false)) return;
  const Scope scope(context_);
  check(driver().cuStreamSynchronize(stream_), "copy GPU memory");
}

}  // namespace epccl::plugin::tcp
