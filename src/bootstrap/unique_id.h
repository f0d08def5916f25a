// A unique id is the listen handle of a root that runs in the process which made it.
#pragma once

#include "base/listener.h"
#include "bootstrap/version.h"
#include "epccl.h"

namespace epccl::bootstrap {

epcclUniqueId makeUniqueId(const SocketAddress& address);

// Throws unless `id` came from makeUniqueId.
ListenHandle listenHandleOf(const epcclUniqueId& id);

// A token has the same form, but leads to a rank of a communicator that exists.
epcclUniqueId makeToken(const ListenHandle& handle, const Version& version = {});
ListenHandle listenHandleOfToken(const epcclUniqueId& token);  // throws unless it is of this version

// Ends the id's root, if it runs in this process.
void retireUniqueId(const ListenHandle& listenHandle);

}  // namespace epccl::bootstrap
