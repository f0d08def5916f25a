#include "comm/creation.h"

#include <future>

#include "base/log.h"
#include "bootstrap/unique_id.h"
#include "nccl/owned.h"

namespace epccl::comm {
namespace {

// Throws the first error that is a cause, and not another rank's report of one.
std::vector<std::shared_ptr<Communicator>> collectRanks(
    std::span<std::future<std::shared_ptr<Communicator>>> futures) {
  std::vector<std::shared_ptr<Communicator>> made;
  std::optional<Error> failure;
  for (auto& future : futures) {
    try {
      made.push_back(future.get());
    } catch (const Error& error) {
      if (!failure || failure->code() == ncclRemoteError) failure = error;
    }
  }
  if (failure) throw Error(*failure);
  return made;
}

}  // namespace

std::vector<std::shared_ptr<Communicator>> createAllRanks(int ranks, const int* cudaDevices,
                                                          const ncclComm_t* ncclComms,
                                                          const Options& options) {
  const ListenHandle id = bootstrap::listenHandleOf(bootstrap::makeUniqueId(SocketAddress::loopback()));
  const auto family = std::make_shared<nccl::NcclFamily>(ranks);
  std::vector<std::future<std::shared_ptr<Communicator>>> futures;
  try {
    for (int rank = 0; rank < ranks; ++rank) {
      const InitArgs args{.id = id,
                          .rank = rank,
                          .ranks = ranks,
                          .cudaDevice = cudaDevices != nullptr ? cudaDevices[rank] : rank,
                          .ncclComm = ncclComms != nullptr ? ncclComms[rank] : nullptr,
                          .family = family};
      futures.push_back(
          std::async(std::launch::async, [=] { return std::make_shared<Communicator>(args, options); }));
    }
    return collectRanks(futures);
  } catch (...) {
    bootstrap::retireUniqueId(id);  // which also releases ranks that wait for one whose thread did not start
    throw;
  }
}

void withdraw(const epcclUniqueId& id, int rank, int ranks, std::string_view reason) noexcept {
  constexpr double kTimeoutSeconds = 30;
  if (rank == 0 && ranks == 1) return;
  try {
    const status::Status status(rank, kTimeoutSeconds);
    bootstrap::Bootstrap(bootstrap::listenHandleOf(id), rank, ranks, status).quit(reason);
  } catch (const std::exception& error) {
    logInfo("rank {} could not tell the others that it failed: {}", rank, error.what());
  }
}

}  // namespace epccl::comm
