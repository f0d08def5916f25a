#pragma once

#include "net/mesh.h"
#include "net/verbs/adapter.h"

namespace epccl::net::verbs {

std::unique_ptr<Mesh> makeMesh(std::shared_ptr<Device> device, const Port& port, MeshShape shape);

}  // namespace epccl::net::verbs
