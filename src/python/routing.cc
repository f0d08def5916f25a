#include "python/routing.h"

#include "protocol/plan.h"

namespace epccl::python {
namespace {

PlanInTensor planFor(Comm& comm, const Sizes& sizes, bool reuse, Transfer& transfer) {
  epcclShape_t shape = sizes.shape;
  shape.maxRecvTokens = std::max<int64_t>(sizes.pairs, 1);  // 0 would select a default
  if (reuse) {
    if (std::optional<PlanInTensor> spare = comm.takeSparePlan(shape, transfer.home()))
      return std::move(*spare);
  }
  size_t bytes = 0;
  check(epcclPlanGetSizes(comm.get(), &shape, &bytes, nullptr));
  const Tensor memory = transfer.empty({static_cast<int64_t>(bytes)}, dtypes().uint8);
  epcclPlan_t made = nullptr;
  check(epcclPlanCreateIn(&made, comm.get(), &shape, memory.data, bytes));
  return {shape, transfer.home(), nb::borrow(memory.object), bytes, {made, {}}};
}

}  // namespace

Routing::Routing(nb::handle comm, const Sizes& sizes, Transfer& transfer)
    : owner_(nb::borrow(comm)),
      comm_(nb::cast<Comm*>(comm)),
      sizes_(sizes),
      reusable_(sizes.fixed && !transfer.isCapturing()),
      plan_(planFor(*comm_, sizes, reusable_, transfer)) {}

Routing::~Routing() {
  if (reusable_ && plan_.handle) comm_->keepSparePlan(std::move(plan_));
}

void Routing::complete() {
  try {
    comm_->run([&] { return epcclComplete(handle(), splitStream_); });
  } catch (const DataError&) {
    comm_->releaseTensors(handle());
    throw;
  }
  comm_->releaseTensors(handle());
  comm_->checkAsync();
}

void Routing::finishQuietly(cudaStream_t stream) {
  try {
    comm_->run([&] { return epcclComplete(handle(), stream); });
  } catch (const std::runtime_error&) {
    return;  // the first error is the one to tell
  }
}

nb::tuple Routing::expose(const void* array) {
  reusable_ = false;
  const auto* start = static_cast<const std::byte*>(addressOf(plan_.memory));
  return nb::make_tuple(plan_.memory, static_cast<const std::byte*>(array) - start);
}

nb::tuple Routing::slotRows() {
  const int32_t* rows = nullptr;
  check(epcclPlanGetSlotRows(handle(), &rows));
  return expose(rows);
}

nb::tuple Routing::routes() {
  const epcclShape_t& shape = plan_.shape;
  PlanView view{.topk = shape.topk,
                .localExperts = shape.localExperts,
                .maxTokens = static_cast<int32_t>(shape.maxTokens),
                .maxRecvTokens = static_cast<int32_t>(shape.maxRecvTokens)};
  view.layOut(comm_->info().nranks, comm_->info().nodes > 1,
              static_cast<std::byte*>(addressOf(plan_.memory)));
  return expose(view.routes);
}

}  // namespace epccl::python
