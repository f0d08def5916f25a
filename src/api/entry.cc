#include "api/entry.h"

#include <nvtx3/nvToolsExt.h>

#include <array>
#include <system_error>

#include "api/arguments.h"
#include "base/log.h"

namespace epccl::api {
namespace {

// A fixed size, so that reporting cannot itself fail.
using Message = std::array<char, 4096>;
thread_local Message lastError{};

const char* keep(Message& message, const char* function, const char* text) noexcept {
  std::snprintf(message.data(), message.size(), "%s%s%s", function != nullptr ? function : "",
                function != nullptr ? ": " : "", text);
  return message.data();
}

}  // namespace

void pushRange(const char* name) noexcept {
  // NVTX would start itself, but two threads' first calls then race.
  [[maybe_unused]] static const bool started = [] {
    nvtxInitialize(nullptr);
    return true;
  }();
  nvtxRangePushA(name);
}

void popRange() noexcept { nvtxRangePop(); }

ncclResult_t report(const char* function, ncclResult_t code, const char* message) noexcept {
  Message current;
  keep(current, function, message);
  // A caller that polls a failed communicator would otherwise fill the log, or repeat what the call has said.
  if (!std::string_view(lastError.data()).ends_with(current.data())) logWarn("{}", current.data());
  lastError = current;
  return code;
}

ncclResult_t reportCurrentException(const char* function) noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return report(function, error.code(), error.what());
  } catch (const std::bad_alloc&) {
    return report(function, ncclSystemError, "out of host memory");
  } catch (const std::system_error& error) {
    return report(function, ncclSystemError, error.what());
  } catch (const std::exception& error) {
    return report(function, ncclInternalError, error.what());
  } catch (...) {
    return report(function, ncclInternalError, "unknown exception");
  }
}

comm::Communicator& communicatorOf(epcclComm_t comm) {
  required(comm, "comm").communicator->checkProcess();
  return *comm->communicator;
}

comm::Communicator& communicatorOf(epcclPlan_t plan) {
  required(plan, "plan").communicator().checkProcess();
  return plan->communicator();
}

}  // namespace epccl::api

using namespace epccl::api;

ncclResult_t epcclGetVersion(int* version) {
  return enter(__func__, [&] { required(version, "version") = EPCCL_VERSION_CODE; });
}

const char* epcclGetLastError(epcclComm_t comm) {
  if (lastError.front() != '\0' || comm == nullptr || comm->communicator->isInForkedChild())
    return lastError.data();
  try {
    // Kept apart, because this thread was not given it: another communicator may have another to tell.
    thread_local Message finalError{};
    const std::optional<epccl::Error> error = comm->communicator->status().finalError();
    return error ? keep(finalError, nullptr, error->what()) : "";
  } catch (const std::exception&) {
    return "out of host memory";
  }
}
