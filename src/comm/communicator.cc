#include "comm/communicator.h"

#include "base/log.h"
#include "bootstrap/client.h"
#include "bootstrap/root.h"
#include "comm/fixtures.h"
#include "nccl/owned.h"
#include "protocol/balancing/calls.h"

namespace epccl::comm {

Communicator::~Communicator() = default;

void Communicator::close() {
  std::exception_ptr failure;
  try {
    engine_->drain();
  } catch (const Error&) {
    failure = std::current_exception();
  }
  if (owned_ && !status_.failed()) owned_->endGently();
  const bool isWatched = !isSettingUp_;
  fixtures_.reset();
  if (isWatched) gossip_.reset();
  status_.end({ncclInvalidUsage, "the communicator has been destroyed"});
  if (!isWatched) gossip_->tellAll();  // no watchdog has
  gossip_.reset();
  bootstrap_.reset();
  root_.reset();
  owned_.reset();
  family_.reset();
  registry_.clear();
  hostCounts_.reset();
  if (failure) std::rethrow_exception(failure);
}

epcclLinkRings_t Communicator::linkRings() const { return fixtures_->linkRings(); }
const char* Communicator::nic() const { return fixtures_->nicNames().c_str(); }
epcclCommStats_t Communicator::stats() const { return fixtures_->stats(); }

void Communicator::checkProcess() const {
  if (isInForkedChild()) fail(ncclInvalidUsage, "comm belongs to the process from which this one was forked");
}

void Communicator::allToAll(const AllToAllCall& call, cudaStream_t stream) {
  launch(call, stream);
  inFlightCalls_.start();
  finishCall();
}

void Communicator::balance(const BalanceCall& call, cudaStream_t stream) {
  if (call.isLocal()) {
    engine_->run(call, stream);
  } else {
    launch(call, stream);
    inFlightCalls_.start();
  }
  finishCall();
}

void Communicator::transfer(std::span<const ReplicaTransferCall> calls, cudaStream_t stream) {
  if (calls.size() > 1) inFlightCalls_.finishEarly(stream);
  for (const ReplicaTransferCall& call : calls) launch(call, stream);
  inFlightCalls_.start();
  finishCall();
}

void Communicator::abort() {
  wasAborted_ = true;
  fixtures_->abort(
      {ncclRemoteError, fmt::format("rank {} aborted the communicator (epcclCommAbort)", rank_)});
}

bootstrap::Bootstrap& Communicator::bootstrapFor(bootstrap::Purpose purpose) {
  status_.check();
  if (const std::optional<int> gone = status_.departedPeer()) fail(ncclRemoteError, "rank {} is gone", *gone);
  if (!bootstrap_) bootstrap_ = std::make_unique<bootstrap::Bootstrap>(rootHandle_, rank_, roster_, status_);
  bootstrap_->setPurpose(purpose);
  return *bootstrap_;
}

void* Communicator::allocateRegistered(size_t bytes) {
  return registry_.allocate(bootstrapFor(bootstrap::Purpose::kMemAlloc), nodes_->topology,
                            engine_->allocator(), bytes);
}

ncclComm_t Communicator::nccl() {
  if (reusesNccl()) return borrowed_;
  if (!owned_) {
    if (!roster_.isFull()) fail(ncclInvalidUsage, "only {} of {} ranks are there", roster_.size(), ranks_);
    owned_ = family_
                 ? family_->take(rank_, status_)
                 : nccl::OwnedNccl::create(bootstrapFor(bootstrap::Purpose::kGetNccl), engine_->cudaDevice());
  }
  return owned_->get();
}

void Communicator::rejectCollective(bootstrap::Purpose purpose, std::string_view reason) noexcept {
  if (purpose == bootstrap::Purpose::kGetNccl && (reusesNccl() || owned_ || family_)) return;  // nobody waits
  try {
    checkProcess();
    bootstrapFor(purpose).reject(reason);
  } catch (const std::exception& error) {
    logInfo("rank {} could not tell the others of a rejected call: {}", rank_, error.what());
  }
}

}  // namespace epccl::comm
