#include "net/interface/device.h"

namespace epccl::net {

const char* nameOf(Transport transport) {
  switch (transport) {
    case Transport::kTcp: return "tcp";
    case Transport::kVerbs: return "verbs";
    case Transport::kOfi: return "ofi";
  }
  return "an unknown transport";
}

}  // namespace epccl::net
