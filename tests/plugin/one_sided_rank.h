// The one-sided table, called as NCCL's proxy calls it.
#pragma once

#include <atomic>
#include <deque>
#include <future>
#include <utility>

#include "plugin/fake_cuda.h"
#include "plugin/harness.h"

namespace epccl {

constexpr int kHost = 1;
constexpr int kGpu = 2;
constexpr uint32_t kIncrement = 1;
constexpr uint32_t kAdd = 2;
constexpr uint64_t kNeverReset = 2;

struct Window {
  [[nodiscard]] uint64_t word(size_t index) {
    return std::atomic_ref(reinterpret_cast<uint64_t*>(bytes.data())[index]).load();
  }

  std::vector<char> bytes;
  void* handle = nullptr;
};

class OneSidedRank {
 public:
  OneSidedRank(const char* symbol, int rank) : table_(symbol), rank_(rank) {
    table_.call(kInit, &context_, uint64_t{7}, &PluginTable::log);
    int devices = 0;
    table_.call(kDevices, &devices);
    std::array<int, 64> properties{};
    table_.call(kGetProperties, rank % devices, properties.data());
    EXPECT_EQ(properties[14], 2) << "the type of NCCL's proxy";
    table_.call(kListen, context_, rank % devices, handle.data(), &listener_);
  }
  OneSidedRank(const OneSidedRank&) = delete;
  ~OneSidedRank() {
    for (Window& window : windows_) {
      if (window.handle != nullptr) withdraw(window);
    }
    table_.call(kDestroyContext, gin_);
    table_.call(kCloseColl, comm_);
    table_.call(kFinalize, context_);
  }

  void connect(std::vector<void*> handles) {
    table_.call(kConnect, context_, handles.data(), static_cast<int>(handles.size()), rank_, listener_,
                &comm_);
    table_.call(kCloseListen, listener_);
    std::array config{8, 0, 3, 0, -1};
    void* deviceHandle = nullptr;
    table_.call(kCreateContext, comm_, config.data(), &gin_, &deviceHandle);
  }

  Window& share(std::vector<char> bytes, int type = kHost, uint64_t flags = 0) {
    Window& window = windows_.emplace_back(Window{std::move(bytes)});
    return enrol(window, addressOf(window, type), window.bytes.size(), type, flags);
  }
  // Another window on the same memory.
  Window& shareAgain(const Window& first, int type, uint64_t flags = 0) {
    return enrol(windows_.emplace_back(), addressOf(first, type), first.bytes.size(), type, flags);
  }
  // Of a real GPU.
  Window& shareGpu(void* memory, size_t bytes) {
    return enrol(windows_.emplace_back(), reinterpret_cast<uintptr_t>(memory), bytes, kGpu, 0);
  }
  void withdraw(Window& window) { table_.call(kDeregMrSym, comm_, std::exchange(window.handle, nullptr)); }

  void* put(uint32_t peer, const Window& from, uint64_t fromOffset, const Window& to, uint64_t toOffset,
            size_t bytes) {
    return post(kIput, fromOffset, from.handle, bytes, toOffset, to.handle, peer);
  }
  void* putAndSignal(uint32_t peer, const Window& from, uint64_t fromOffset, const Window& to,
                     uint64_t toOffset, size_t bytes, const Window& signals, uint64_t signalOffset,
                     uint64_t value, uint32_t operation) {
    return post(kIputSignal, fromOffset, from.handle, bytes, toOffset, to.handle, peer, signalOffset,
                signals.handle, value, operation);
  }
  void* signal(uint32_t peer, const Window& signals, uint64_t offset, uint64_t value = 9,
               uint32_t operation = kIncrement) {
    return putAndSignal(peer, {}, 0, {}, 0, 0, signals, offset, value, operation);
  }
  void* get(uint32_t peer, const Window& from, uint64_t fromOffset, const Window& to, uint64_t toOffset,
            size_t bytes) {
    return post(kIget, fromOffset, from.handle, bytes, toOffset, to.handle, peer);
  }
  void* flush(uint32_t peer) {
    void* request = &request;
    table_.call(kIflush, gin_, 0, static_cast<void*>(nullptr), peer, &request);
    return request;
  }

  void progress() { table_.call(kProgress, gin_); }
  void finish(void* request) {
    until([&] {
      int done = -1;
      table_.call(kTest, comm_, request, &done);
      return done == 1;
    });
  }
  void await(const std::function<bool()>& isDone) {
    until([&] { return progress(), isDone(); });
  }
  bool hasError() {
    bool found = false;
    table_.call(kQueryLastError, gin_, &found);
    return found;
  }

  Harness::Handle handle{};

 private:
  enum Entry {
    kName,
    kInit,
    kDevices,
    kGetProperties,
    kListen,
    kConnect,
    kCreateContext,
    kRegMrSym,
    kRegMrSymDmaBuf,
    kDeregMrSym,
    kDestroyContext,
    kCloseColl,
    kCloseListen,
    kIput,
    kIputSignal,
    kIget,
    kIflush,
    kTest,
    kProgress,
    kQueryLastError,
    kFinalize
  };

  static uint64_t addressOf(const Window& window, int type) {
    return reinterpret_cast<uintptr_t>(window.bytes.data()) | (type == kGpu ? kFakeGpuBit : 0);
  }

  Window& enrol(Window& window, uint64_t address, size_t bytes, int type, uint64_t flags) {
    void* forDevice = nullptr;
    table_.call(kRegMrSym, comm_, address, bytes, type, flags, &window.handle, &forDevice);
    return window;
  }

  template <class... Args>
  void* post(Entry entry, Args... args) {
    void* request = nullptr;
    table_.call(entry, gin_, 1, args..., &request);
    EXPECT_NE(request, nullptr) << "NCCL tests it at once";
    return request;
  }

  PluginTable table_;
  int rank_;
  void* context_ = nullptr;
  void* listener_ = nullptr;
  void* comm_ = nullptr;
  void* gin_ = nullptr;
  std::deque<Window> windows_;
};

// A rank serves the others until all have finished.
inline void onRanks(int ranks, const std::function<void(OneSidedRank&, int)>& body) {
  std::deque<OneSidedRank> all;
  std::vector<void*> handles;
  for (int rank = 0; rank < ranks; ++rank)
    handles.push_back(
        all.emplace_back(rank % 2 == 0 ? "ncclRmaPlugin_v13" : "ncclGinPlugin_v13", rank).handle.data());
  std::atomic<int> finished = 0;
  std::vector<std::future<void>> threads;
  for (int rank = 0; rank < ranks; ++rank) {
    threads.push_back(std::async(std::launch::async, [&, rank] {
      all[rank].connect(handles);
      body(all[rank], rank);
      ++finished;
      all[rank].await([&] { return finished == ranks; });
    }));
  }
  for (auto& thread : threads) thread.get();
}

}  // namespace epccl
