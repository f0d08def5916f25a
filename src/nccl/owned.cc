#include "nccl/owned.h"

#include <future>

#include "base/log.h"

namespace epccl::nccl {
namespace {

// ncclCommDestroy waits for live ranks of the same machine; epcclCommDestroy must not.
constexpr double kDestroySeconds = 5;

constexpr const char* kCreating = "creating an NCCL communicator";

}  // namespace

void OwnedNccl::init(int ranks, const ncclUniqueId& id, int rank, double timeoutSeconds) {
  const ncclResult_t issued = nccl_.commInitRank(&comm_, ranks, id, rank);
  nccl_.check(nccl_.settle(issued, comm_, Deadline::after(timeoutSeconds)), "ncclCommInitRank");
}

std::shared_ptr<OwnedNccl> OwnedNccl::create(bootstrap::Bootstrap& bootstrap, int cudaDevice) {
  std::shared_ptr<OwnedNccl> owned;
  ncclUniqueId id{};
  bootstrap.together([&] {
    const NcclLibrary nccl = NcclLibrary::load();
    owned = std::make_shared<OwnedNccl>(nccl, cudaDevice);
    if (bootstrap.rank() == 0) nccl.check(nccl.getUniqueId(&id), "ncclGetUniqueId");
  });
  id = bootstrap.gather(id).front();

  const Deadline deadline = bootstrap.deadline();
  const auto init = [owned, id, ranks = bootstrap.ranks(), rank = bootstrap.rank(),
                     seconds = bootstrap.timeoutSeconds()] { owned->init(ranks, id, rank, seconds); };
  bootstrap.together([&] { runAside(cudaDevice, init, [&] { bootstrap.checkWhile(deadline, kCreating); }); });
  return owned;
}

OwnedNccl::~OwnedNccl() {
  if (comm_ == nullptr) return;
  try {
    const Deadline deadline = Deadline::after(kDestroySeconds);
    runAside(
        cudaDevice_, [end = gently_ ? nccl_.commDestroy : nccl_.commAbort, comm = comm_] { end(comm); },
        [&] { deadline.check("destroying an NCCL communicator, which goes on in the background"); });
  } catch (const std::exception& error) {
    logWarn("{}", error.what());
  }
}

std::shared_ptr<OwnedNccl> NcclFamily::take(int rank, const status::Status& status) {
  const std::lock_guard lock(mutex_);
  if (members_.empty()) {
    const NcclLibrary nccl = NcclLibrary::load();
    ncclUniqueId id{};
    nccl.check(nccl.getUniqueId(&id), "ncclGetUniqueId");

    const int ranks = static_cast<int>(cudaDevices_.size());
    const double seconds = status.timeoutSeconds();
    const Deadline deadline = status.deadline();
    std::vector<std::shared_ptr<OwnedNccl>> members;
    std::vector<std::future<void>> inits;
    for (int member = 0; member < ranks; ++member) {
      const auto& owned = members.emplace_back(std::make_shared<OwnedNccl>(nccl, cudaDevices_[member]));
      inits.push_back(std::async(
          std::launch::async, runAside, cudaDevices_[member],
          [=] { owned->init(ranks, id, member, seconds); }, [deadline] { deadline.check(kCreating); }));
    }
    for (std::future<void>& init : inits) init.get();
    members_ = std::move(members);
  }
  return std::move(members_[rank]);
}

}  // namespace epccl::nccl
