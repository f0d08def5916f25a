#include "gpu/runtime/context.h"

#include "gpu/runtime/check.h"
#include "gpu/runtime/driver.h"

namespace epccl::gpu {

Context::Context(int ordinal) {
  check(driver().cuDeviceGet(&device_, ordinal), "cuDeviceGet");
  check(driver().cuDevicePrimaryCtxRetain(&handle_, device_), "opening the GPU");
}

Context::~Context() { warnIfFailed(driver().cuDevicePrimaryCtxRelease(device_), "closing the GPU"); }

ContextScope::ContextScope(const Context& context) noexcept {
  const Driver& cuda = driver();
  warnIfFailed(cuda.cuCtxGetCurrent(&previous_), "cuCtxGetCurrent");
  switched_ = previous_ != context.handle();
  if (switched_) warnIfFailed(cuda.cuCtxSetCurrent(context.handle()), "cuCtxSetCurrent");
}

ContextScope::~ContextScope() {
  if (switched_) warnIfFailed(driver().cuCtxSetCurrent(previous_), "cuCtxSetCurrent");
}

SetupScope::SetupScope(const Context& context) noexcept : context_(context) {
  warnIfFailed(cudaThreadExchangeStreamCaptureMode(&mode_), "relaxing the capture mode");
}

SetupScope::~SetupScope() {
  warnIfFailed(cudaThreadExchangeStreamCaptureMode(&mode_), "restoring the capture mode");
}

}  // namespace epccl::gpu
