// What the entries of the two-sided and the one-sided tables share.
#pragma once

#include "base/error.h"
#include "base/log.h"
#include "plugin/abi.h"

namespace epccl::plugin {

constexpr const char* kName = "epccl";

template <typename Body>
ncclResult_t guarded(const Body& body) noexcept {
  try {
    body();
    return ncclSuccess;
  } catch (const Error& error) {
    logWarn("{}", error.what());
    return error.code();
  } catch (const std::exception& error) {
    logWarn("{}", error.what());
    return ncclSystemError;
  }
}

template <typename Object>
ncclResult_t destroy(void* object) {
  delete static_cast<Object*>(object);
  return ncclSuccess;
}

ncclResult_t countDevices(int* count);
ncclResult_t getPropertiesV12(int index, abi::PropertiesV12* properties);

}  // namespace epccl::plugin
