#pragma once

#include "net/verbs/adapter.h"
#include "plugin/interface/carrier.h"
#include "plugin/interface/team.h"

namespace epccl::plugin::verbs {

// Collective.
std::unique_ptr<Carrier> makeCarrier(const net::verbs::Port& port, const Team& team);

}  // namespace epccl::plugin::verbs
