#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "net/interface/device.h"
#include "net/verbs/gid.h"
#include "net/verbs/library.h"

namespace epccl::net::verbs {

class Watcher;
struct Watched;

// An open RDMA device: what its ports share.
class Adapter : public std::enable_shared_from_this<Adapter> {
 public:
  explicit Adapter(ibv_device* device);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const std::string& pciPath() const { return pciPath_; }
  [[nodiscard]] const std::string& dataDirectPath() const { return dataDirectPath_; }
  [[nodiscard]] const std::string& sysfsPath() const { return sysfsPath_; }
  [[nodiscard]] ibv_context* context() const { return context_.get(); }
  [[nodiscard]] ibv_pd* domain() const { return domain_.get(); }
  [[nodiscard]] const ibv_device_attr& limits() const { return limits_; }
  [[nodiscard]] bool takesDmaBuf() const { return takesDmaBuf_; }

  // These ask the device each time, since links flap and addresses move.
  [[nodiscard]] ibv_port_attr queryPort(uint8_t port) const;
  [[nodiscard]] std::optional<Gid> queryGid(uint8_t port, uint8_t index) const;
  [[nodiscard]] std::vector<Gid> gidTable(uint8_t port) const;

  // Through the cache: a region lasts as long as any of its users.
  std::shared_ptr<const Region> registerMemory(const Memory& memory);
  // These go past the cache.
  std::shared_ptr<const Region> registerAlone(const Memory& memory, unsigned access);
  [[nodiscard]] Owned<ibv_mr> pin(const Memory& memory, unsigned access) const;

  // `watched` hears of the queue's failure, and must outlive it.
  Owned<ibv_cq> createCompletionQueue(size_t entries, Watched& watched,
                                      ibv_comp_channel* channel = nullptr) const;

  // The thread that watches this adapter's connections. It runs while anyone holds it.
  std::shared_ptr<Watcher> watcher();

  // Throws for a verbs call that has just failed, with the remedy if locked memory ran out.
  [[noreturn]] void failTo(std::string_view what) const;

 private:
  std::string name_;
  std::string sysfsPath_;
  std::string pciPath_;
  std::string dataDirectPath_;
  Owned<ibv_context> context_;
  Owned<ibv_pd> domain_;
  ibv_device_attr limits_{};
  bool takesDmaBuf_ = false;

  std::mutex mutex_;
  std::vector<std::weak_ptr<const Region>> regions_;
  std::weak_ptr<Watcher> watcher_;
};

// One port of an adapter.
struct Port {
  // "mlx5_0", or "mlx4_0:2" on an adapter with several.
  [[nodiscard]] std::string name() const;

  std::shared_ptr<Adapter> adapter;
  uint8_t number = 0;
};

constexpr unsigned mtuBytes(unsigned code) { return 128U << code; }

// Whether a kernel module lets verbs pin GPU memory by address.
bool peerMemoryLoaded();

}  // namespace epccl::net::verbs
