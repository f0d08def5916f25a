#include "net/verbs/data_direct.h"

#include <array>
#include <climits>

#include "base/settings.h"
#include "base/shared_library.h"
#include "net/interface/sysfs.h"

namespace epccl::net::verbs {
namespace {

constexpr int kDataDirectAccess = 1;

// Both are null before rdma-core 54, whose headers are therefore not needed.
struct Mlx5 {
  int (*sysfsPath)(ibv_context*, char* path, size_t room);
  ibv_mr* (*regDmaBufMr)(ibv_pd*, uint64_t offset, size_t bytes, uint64_t address, int fd, int access,
                         int vendorAccess);
};

const Mlx5& mlx5() {
  static const Mlx5 functions = [] {
    Mlx5 bound{};
    if (const std::optional<SharedLibrary> file = SharedLibrary::load("libmlx5.so.1")) {
      file->bindOptional(bound.sysfsPath, "mlx5dv_get_data_direct_sysfs_path");
      file->bindOptional(bound.regDmaBufMr, "mlx5dv_reg_dmabuf_mr");
    }
    return bound;
  }();
  return functions;
}

}  // namespace

// The library answers for other makers' devices too, with an error.
std::string dataDirectPathOf(ibv_pd* domain) {
  if (!settings::flag("EPCCL_IB_DATA_DIRECT") || mlx5().sysfsPath == nullptr || mlx5().regDmaBufMr == nullptr)
    return {};
  std::array<char, PATH_MAX> path{};
  if (mlx5().sysfsPath(domain->context, path.data(), path.size() - 1) != 0) return {};
  return pciPathOf(std::string("/sys") + path.data());
}

Owned<ibv_mr> pinDataDirect(ibv_pd* domain, const Memory& memory, unsigned access) {
  return Owned<ibv_mr>(mlx5().regDmaBufMr(domain, memory.dmaBufOffset, memory.bytes,
                                          reinterpret_cast<uintptr_t>(memory.data), memory.dmaBuf,
                                          static_cast<int>(access), kDataDirectAccess));
}

}  // namespace epccl::net::verbs
