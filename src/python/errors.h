// The exceptions that Python sees, and the C API's results as such.
#pragma once

#include <stdexcept>

#include "epccl.h"

namespace epccl::python {

struct Error : std::runtime_error {
  using runtime_error::runtime_error;
};
struct ArgumentError : std::runtime_error {
  using runtime_error::runtime_error;
};
struct DataError : std::runtime_error {  // found by a call that has run
  using runtime_error::runtime_error;
};
struct RemoteError : std::runtime_error {
  using runtime_error::runtime_error;
};

inline void check(ncclResult_t result) {
  switch (result) {
    case ncclSuccess: return;
    case ncclInvalidArgument: throw ArgumentError(epcclGetLastError(nullptr));
    case ncclRemoteError: throw RemoteError(epcclGetLastError(nullptr));
    default: throw Error(epcclGetLastError(nullptr));
  }
}

}  // namespace epccl::python
