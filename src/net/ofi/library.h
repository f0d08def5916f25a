#pragma once

#include <rdma/fabric.h>

#include <memory>
#include <string>
#include <string_view>

namespace epccl::net::ofi {

// libfabric, bound at run time. All its other calls are inline, and go straight to the provider.
struct Library {
  // Throws where it is missing.
  static const Library& get();

  // What epccl asks for: the library's own version, up to the first that takes DMA-BUFs.
  uint32_t version;
  decltype(&fi_getinfo) getInfo;
  decltype(&fi_dupinfo) copyInfo;
  decltype(&fi_freeinfo) freeInfo;
  decltype(&fi_fabric) openFabric;
  decltype(&fi_strerror) errorText;
};

// From here on a provider can be kept from calling CUDA, which could wait for a kernel that waits for it.
constexpr uint32_t kVersionForGpus = FI_VERSION(1, 18);
constexpr uint32_t kVersionForDmaBufs = FI_VERSION(1, 20);

// What those versions added to the ABI. Debian 12's headers, of 1.17, lack it.
constexpr int kOptionCudaPermitted = 10;
constexpr int kOptionSharedMemoryPermitted = 11;
constexpr uint64_t kRegistersDmaBuf = uint64_t{1} << 40;
struct DmaBuf {
  int fd;
  uint64_t offset;
  size_t bytes;
  void* base;
};

struct Close {
  void operator()(fi_info* info) const { Library::get().freeInfo(info); }
  template <class Object>
  void operator()(Object* object) const {
    fi_close(&object->fid);
  }
};

template <class Object>
using Owned = std::unique_ptr<Object, Close>;

}  // namespace epccl::net::ofi
