#pragma once

#include "net/verbs/adapter.h"
#include "net/verbs/wire.h"

// What connections and endpoints share: the description of an end, and the words for its failures.
namespace epccl::net::verbs {

// The port's part of it, as it is now. Throws if the port is down.
ConnectionInfo connectionInfoAt(const Port& port);
// Sets the class of service and the number of queue pairs.
void chooseService(ConnectionInfo& info, const Options& options);

Details detailsOf(const ConnectionInfo& info);
ConnectionInfo connectionInfoIn(const Details& details, const SocketAddress& peer);
void checkReachable(const Port& port, const ConnectionInfo& local, const ConnectionInfo& remote,
                    const SocketAddress& peer);

std::string describeFailure(ibv_wc_status status, uint32_t vendorError);
std::string describeSilence(double seconds);

}  // namespace epccl::net::verbs
