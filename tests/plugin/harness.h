#pragma once

#include <dlfcn.h>

#include <array>
#include <cstdarg>
#include <cstring>
#include <memory>

#include "net/helpers.h"

namespace epccl {

inline std::filesystem::path pluginPath() {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path() / "../lib/libnccl-net-epccl.so";
}

// One of the plugin's tables. It finds entries by position, so that it shares no declaration with the plugin.
class PluginTable {
 public:
  explicit PluginTable(const std::string& symbol)
      : library_(dlopen(pluginPath().c_str(), RTLD_NOW), dlclose) {
    if (!library_) throw std::runtime_error(dlerror());
    table_ = static_cast<void**>(dlsym(library_.get(), symbol.c_str()));
    if (table_ == nullptr) throw std::runtime_error(dlerror());
  }

  static void log(int level, unsigned long /*flags*/, const char* /*file*/, int /*line*/, const char* format,
                  ...) {
    std::array<char, 1024> text{};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text.data(), text.size(), format, arguments);
    va_end(arguments);
    if (level == 2) lastWarning() = text.data();
  }

  // A failure becomes an Error with the warning that the plugin logged for it.
  template <typename... Args>
  void call(int entry, Args... args) {
    lastWarning().clear();
    const ncclResult_t result = reinterpret_cast<ncclResult_t (*)(Args...)>(table_[entry])(args...);
    if (result != ncclSuccess) throw Error(result, lastWarning());
  }

 protected:
  void** table_ = nullptr;

 private:
  static std::string& lastWarning() {
    thread_local std::string text;
    return text;
  }

  std::unique_ptr<void, int (*)(void*)> library_;
};

// Loads the plugin and calls it as NCCL does. It finds properties by offset.
class Harness : PluginTable {
 public:
  using Handle = std::array<char, 128>;

  struct Properties {
    std::string name;
    const char* pciPath;
    int ptrSupport, speed, maxRecvs, netDeviceType;
    std::array<char, 256> raw;

    template <typename T>
    [[nodiscard]] T at(size_t offset) const {
      T value{};
      std::memcpy(&value, raw.data() + offset, sizeof value);
      return value;
    }
  };

  struct Buffer {
    void* data;
    size_t bytes;
    int tag;
    void* memory;
  };

  explicit Harness(int version)
      : PluginTable("ncclNetPlugin_v" + std::to_string(version)), version_(version) {}
  Harness(const Harness&) = delete;
  Harness& operator=(const Harness&) = delete;
  ~Harness() {
    if (version_ >= 11) {
      EXPECT_EQ(reinterpret_cast<ncclResult_t (*)(void*)>(table_[kFinalize])(context_), ncclSuccess);
    }
  }

  [[nodiscard]] const char* name() const { return static_cast<const char*>(table_[kName]); }

  void init() {
    void* noProfiler = nullptr;
    if (version_ >= 11) return call(kInit, &context_, uint64_t{7}, &trafficClass_, &log, noProfiler);
    version_ == 10 ? call(kInit, &log, noProfiler) : call(kInit, &log);
  }

  int devices() {
    int count = 0;
    call(kDevices, &count);
    return count;
  }

  Properties properties(int device) {
    alignas(8) std::array<char, 256> raw{};
    raw.fill(kUntouched);
    call(kGetProperties, device, raw.data());
    Properties p{.raw = raw};
    const size_t shift = version_ >= 9 ? 4 : 0;
    return {p.at<const char*>(0),
            p.at<const char*>(8),
            p.at<int>(24),
            p.at<int>(32 + shift),
            p.at<int>(48 + shift),
            p.at<int>(52 + shift),
            raw};
  }

  void* listen(int device, Handle& handle) {
    void* comm = nullptr;
    version_ >= 11 ? call(kListen, context_, device, handle.data(), &comm)
                   : call(kListen, device, handle.data(), &comm);
    return comm;
  }

  void* connect(int device, Handle& handle) {
    void* comm = nullptr;
    void* offload = nullptr;
    if (version_ >= 11) call(kConnect, context_, device, handle.data(), &comm, &offload);
    if (version_ == 10) call(kConnect, device, &trafficClass_, handle.data(), &comm, &offload);
    if (version_ <= 9) call(kConnect, device, handle.data(), &comm, &offload);
    return comm;
  }

  void* accept(void* listenComm) {
    void* comm = nullptr;
    void* offload = nullptr;
    call(kAccept, listenComm, &comm, &offload);
    return comm;
  }

  void* regMr(void* comm, void* data, size_t bytes, int type = 1) {
    void* memory = nullptr;
    call(kRegMr, comm, data, bytes, type, &memory);
    return memory;
  }
  void deregMr(void* comm, void* memory) { call(kDeregMr, comm, memory); }

  void* isend(void* comm, const Buffer& b) {
    void* request = &request;
    void* noProfile = nullptr;
    if (version_ == 8) call(kIsend, comm, b.data, static_cast<int>(b.bytes), b.tag, b.memory, &request);
    if (version_ == 9) call(kIsend, comm, b.data, b.bytes, b.tag, b.memory, &request);
    if (version_ >= 10) call(kIsend, comm, b.data, b.bytes, b.tag, b.memory, noProfile, &request);
    return request;
  }

  void* irecv(void* comm, const std::vector<Buffer>& group) {
    Columns c(group);
    void* request = reinterpret_cast<void*>(1);  // The hint that completion is optional.
    if (version_ == 8) call(kIrecv, comm, c.n, c.data, c.narrowSizes, c.tags, c.memories, &request);
    if (version_ == 9) call(kIrecv, comm, c.n, c.data, c.sizes, c.tags, c.memories, &request);
    if (version_ >= 10) call(kIrecv, comm, c.n, c.data, c.sizes, c.tags, c.memories, c.profiles, &request);
    return request;
  }

  void* iflush(void* comm, const std::vector<Buffer>& group) {
    Columns c(group);
    void* request = &request;
    call(kIflush, comm, c.n, c.data, c.narrowSizes, c.memories, &request);
    return request;
  }

  bool test(void* request, int* sizes = nullptr) {
    int done = -1;
    call(kTest, request, &done, sizes);
    return done != 0;
  }

  void closeSend(void* comm) { call(kCloseSend, comm); }
  void closeRecv(void* comm) { call(kCloseRecv, comm); }
  void closeListen(void* comm) { call(kCloseListen, comm); }

  static constexpr char kUntouched = 0x55;

 private:
  enum Entry {
    kName,
    kInit,
    kDevices,
    kGetProperties,
    kListen,
    kConnect,
    kAccept,
    kRegMr,
    kRegMrDmaBuf,
    kDeregMr,
    kIsend,
    kIrecv,
    kIflush,
    kTest,
    kCloseSend,
    kCloseRecv,
    kCloseListen,
    kFinalize = 20
  };

  struct Columns {
    explicit Columns(const std::vector<Buffer>& group) {
      for (const Buffer& buffer : group) {
        data[n] = buffer.data;
        sizes[n] = buffer.bytes;
        narrowSizes[n] = static_cast<int>(buffer.bytes);
        tags[n] = buffer.tag;
        memories[n++] = buffer.memory;
      }
    }
    int n = 0;
    void* data[16]{};
    size_t sizes[16]{};
    int narrowSizes[16]{};
    int tags[16]{};
    void* memories[16]{};
    void* profiles[16]{};
  };

  int version_;
  void* context_ = nullptr;
  int trafficClass_ = -1;
};

}  // namespace epccl
