#include "plugin/state.h"

#include <unistd.h>

#include <cstring>
#include <map>
#include <mutex>

#include "base/error.h"
#include "base/log.h"
#include "base/settings.h"
#include "plugin/devices.h"
#include "plugin/handle.h"

namespace epccl::plugin {
namespace {

struct Session {
  pid_t process = getpid();
  int users = 0;
  Devices devices = openDevices();
  uint64_t attempts = 0;
  std::map<uint64_t, std::unique_ptr<Connector>> connectors;
};

// A forked child that exits shares the parent's device descriptors, and must not destroy what they hold.
struct EndInOwnProcess {
  void operator()(Session* ended) const {
    if (ended->process == getpid()) delete ended;
  }
};

std::mutex mutex;
std::unique_ptr<Session, EndInOwnProcess> session;
std::atomic<abi::Logger> ncclLogger{nullptr};

void logThroughNccl(LogLevel level, const char* message) {
  const abi::Logger logger = ncclLogger.load();
  if (level == LogLevel::kWarn) {
    logger(abi::kLogWarn, abi::kLogAll, "epccl", 0, "NET/epccl : %s", message);
  } else {
    logger(level == LogLevel::kInfo ? abi::kLogInfo : abi::kLogTrace, abi::kLogInit | abi::kLogNet, "epccl",
           0, "NET/epccl : %s", message);
  }
}

Session& current() {
  if (!session) fail(ncclInvalidUsage, "the plugin was used before init");
  return *session;
}

}  // namespace

void open(abi::Logger logger) {
  if (logger != nullptr) {
    ncclLogger.store(logger);
    setLogSink(logThroughNccl);
  }
  const std::lock_guard lock(mutex);
  if (!session) {
    settings::checkAll();
    settings::warnOfUnknownNames();
    session.reset(new Session);
    std::string names;
    for (size_t index = 0; index < session->devices.size(); ++index) {
      names += fmt::format(" [{}]{}", index, session->devices[index]->info().name);
    }
    logInfo("using {} on{}", nameOf(session->devices[0]->info().transport), names);
  }
  ++session->users;
}

void close() {
  const std::lock_guard lock(mutex);
  if (--current().users == 0) session.reset();
}

int deviceCount() {
  const std::lock_guard lock(mutex);
  return static_cast<int>(current().devices.size());
}

Device& device(int index) {
  const std::lock_guard lock(mutex);
  const Devices& devices = current().devices;
  if (index < 0 || static_cast<size_t>(index) >= devices.size()) {
    fail(ncclInvalidArgument, "there is no device {}, only {}", index, devices.size());
  }
  return *devices[static_cast<size_t>(index)];
}

void writeHandle(void* handle, const ListenHandle& listenHandle) {
  const Handle contents{.listenHandle = listenHandle};
  std::memset(handle, 0, abi::kHandleBytes);
  std::memcpy(handle, &contents, sizeof contents);
}

std::unique_ptr<Sender> connect(int deviceIndex, void* handle, const Options& options) {
  Handle contents = readHandle(handle);

  // The connector leaves the map while it runs: other threads need not wait, and one that fails is gone.
  std::unique_ptr<Connector> connector;
  {
    const std::lock_guard lock(mutex);
    if (auto resumed = current().connectors.extract(contents.attempt)) {
      connector = std::move(resumed.mapped());
    } else {
      contents.attempt = ++current().attempts;
    }
  }
  if (!connector)
    connector = std::make_unique<Connector>(device(deviceIndex), contents.listenHandle, options);
  if (std::unique_ptr<Sender> sender = connector->poll()) return sender;

  std::memcpy(handle, &contents, sizeof contents);
  const std::lock_guard lock(mutex);
  current().connectors.emplace(contents.attempt, std::move(connector));
  return nullptr;
}

}  // namespace epccl::plugin
