#include "net/ofi/library.h"

#include <algorithm>

#include "base/error.h"
#include "base/shared_library.h"

namespace epccl::net::ofi {

// The newest form of each function is bound. Later versions only add fields at the ends of their structs, and
// the library allocates those.
const Library& Library::get() {
  static const Library library = [] {
    std::string why;
    const std::optional<SharedLibrary> file = SharedLibrary::load("libfabric.so.1", &why);
    if (!file) fail(ncclSystemError, "{} (install libfabric, or add its folder to LD_LIBRARY_PATH)", why);
    Library bound{};
    decltype(&fi_version) version = nullptr;
    file->bind(version, "fi_version");
    bound.version = std::min(version(), kVersionForDmaBufs);
    file->bind(bound.getInfo, "fi_getinfo");
    file->bind(bound.copyInfo, "fi_dupinfo");
    file->bind(bound.freeInfo, "fi_freeinfo");
    file->bind(bound.openFabric, "fi_fabric");
    file->bind(bound.errorText, "fi_strerror");
    return bound;
  }();
  return library;
}

}  // namespace epccl::net::ofi
