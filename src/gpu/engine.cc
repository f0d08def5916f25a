#include "gpu/engine.h"

#include <algorithm>
#include <atomic>
#include <optional>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "base/settings.h"
#include "gpu/kernels.h"
#include "gpu/launch/choice.h"
#include "gpu/launch/loaded_code.h"
#include "gpu/launch/word_copy.h"
#include "gpu/routing/balance.h"
#include "gpu/routing/id_counts.h"
#include "gpu/runtime/call_chain.h"
#include "gpu/runtime/check.h"
#include "gpu/runtime/device.h"
#include "gpu/runtime/memory.h"
#include "gpu/step/masks.h"

namespace epccl {
namespace gpu {
namespace {

constexpr uint64_t kLinkRingBytes = 14 << 20;    // covers NVLink's bandwidth x delay
constexpr uint64_t kCachedRingBytes = 30 << 20;  // of all the ranks on one GPU, so that they stay in its L2
constexpr uint64_t kRingGranule = 4096;
constexpr int kSharedGpuPushTokens = 48;  // beyond it, the copies for all ranks crowd one L2

class GpuEngine final : public Engine {
 public:
  explicit GpuEngine(std::shared_ptr<Device> device)
      : device_(std::move(device)), allocator_(device_, launchWordCopy) {
    const SetupScope scope(device_->context());
    comm_.hasTma = settings::flag("EPCCL_BULK_COPY") && loadedCodeHasTma();
    comm_.oneShots = settings::flag("EPCCL_PHASED_KERNELS");
    chain_.emplace();
  }

  ~GpuEngine() override {
    const SetupScope scope(device_->context());
    chain_.reset();
  }

  int cudaDevice() const override { return device_->traits().ordinal; }
  DeviceUuid uuid() const override { return device_->traits().uuid; }
  std::string pciBusId() const override { return device_->traits().pciBusId; }

  uint64_t defaultRingBytes(int /*ranks*/, int ranksOnDevice) const override {
    const uint64_t share = kCachedRingBytes / std::max(ranksOnDevice, 1);
    return std::min(kLinkRingBytes, share / kRingGranule * kRingGranule);
  }

  Allocator& allocator() override { return allocator_; }

  void checkPointer(const void* pointer, const char* name) const override {
    const ContextScope scope(device_->context());
    checkReachable(cudaDevice(), pointer, name);
  }

  bool isCapturing(cudaStream_t stream) const override {
    const ContextScope scope(device_->context());
    cudaStreamCaptureStatus status{};
    check(cudaStreamIsCapturing(stream, &status), "querying the stream");
    return status != cudaStreamCaptureStatusNone;
  }

  void attach(const Wiring& wiring) override {
    // A block fills an SM, and the blocks of all ranks wait for each other.
    const int sms = device_->traits().sms;
    if (wiring.ranksOnDevice > sms) {
      fail(ncclInvalidUsage, "{} ranks share GPU {}, which has only {} SMs; each rank needs one",
           wiring.ranksOnDevice, cudaDevice(), sms);
    }
    maxSms_ = sms / std::max(wiring.ranksOnDevice, 1);
    sharedGpuSms_ = wiring.ranksOnDevice > 1 ? maxSms_ / 2 * 2 : 0;
    const int wanted = wiring.sms > 0 ? wiring.sms : automaticSms(wiring.linkRate, comm_.hasTma, sms);
    comm_.defaultSms = std::min(wanted, maxSms_);

    const auto pushTokens = static_cast<int>(settings::integer("EPCCL_PUSH_TOKENS"));
    comm_.splitPushTokens = pushTokens >= 0 ? pushTokens : kDefaultPushTokens;
    comm_.pushTokens = pushTokens < 0 && sharedGpuSms_ != 0 ? kSharedGpuPushTokens : comm_.splitPushTokens;
    comm_.sharedBytes = device_->traits().sharedBytes;

    std::vector<std::byte*> workspaces(wiring.workspaces.begin(), wiring.workspaces.end());
    std::ranges::replace(workspaces, nullptr, wiring.proxy.signals);
    constexpr size_t kTableBytesARank = sizeof(std::byte*) + kNetPaths * sizeof(Link) + 2 * sizeof(int32_t);
    if (!tables_) tables_ = allocator_.allocatePages(wiring.map.ranks * kTableBytesARank);
    tableBytes_ = 0;
    comm_.map = wiring.map;
    comm_.rank = wiring.rank;
    comm_.own = wiring.workspaces[wiring.rank];
    comm_.workspaces = upload(workspaces);
    comm_.status = wiring.status;
    if (wiring.proxy.topology != nullptr) attachProxy(wiring.proxy);
  }

  int defaultSms() const override { return comm_.defaultSms; }
  const char* latestKernel() const override { return latestKernel_; }

  void run(const DispatchCall& call, cudaStream_t stream) override { enqueue(call, stream); }
  void run(const AllToAllCall& call, cudaStream_t stream) override { enqueue(call, stream); }
  void run(const ReplicaTransferCall& call, cudaStream_t stream) override { enqueue(call, stream); }

  void run(const CombineCall& call, cudaStream_t stream) override {
    if (!runsInHalves(comm_, call)) return enqueue(call, stream);
    CombineCall half = call;
    half.common.half = Half::kFirst;
    enqueue(half, stream);
    half.common.half = Half::kSecond;
    half.widenForSecondHalf(comm_.defaultSms);
    enqueue(half, stream);
  }

  void run(const BalanceCall& given, cudaStream_t stream) override {
    BalanceCall call = given;
    call.nodeOfRank = nodeOfRank_;
    if (!call.isLocal()) return enqueue(call, stream);
    const ContextScope scope(device_->context());
    chain_->append(stream, [&] { launchReroute(comm_, call, stream); });  // behind changes of the mask
  }

  void follow(cudaStream_t stream) override {
    const ContextScope scope(device_->context());
    chain_->append(stream, [] {});
  }

  void setMask(int rank, bool masked, cudaStream_t stream) override {
    enqueue({.rank = rank, .masked = masked}, stream);
  }
  void getMask(int32_t* mask, cudaStream_t stream) override { enqueue({.copy = mask}, stream); }

  void countIds(const IdCountsCall& call, cudaStream_t stream) override {
    const ContextScope scope(device_->context());
    launchIdCounts(call, stream);
  }

  void drain() override {
    const SetupScope scope(device_->context());
    chain_->awaitEagerCalls();
  }

 private:
  template <class T>
  const T* upload(const std::vector<T>& table) {
    const size_t bytes = std::span(table).size_bytes();
    std::byte* data = tables_->data() + tableBytes_;
    tableBytes_ += bytes;
    allocator_.copy(data, table.data(), bytes);
    return reinterpret_cast<const T*>(data);
  }

  void attachProxy(const ProxyChannel& proxy) {
    const Topology& topology = *proxy.topology;
    std::vector<Link> links;
    for (const NetPath path : {NetPath::kRelay, NetPath::kDirect}) {
      for (int peer = 0; peer < topology.ranks(); ++peer)
        links.push_back(topology.link(comm_.rank, peer, path));
    }
    std::vector<int32_t> nodes(topology.ranks());
    for (int peer = 0; peer < topology.ranks(); ++peer) nodes[peer] = topology.nodeOf(peer);
    const std::span group = topology.groupOf(comm_.rank, NetPath::kRelay);
    comm_.proxySignals = proxy.signals;
    comm_.linkRings = proxy.rings;
    comm_.links = upload(links);
    nodeOfRank_ = upload(nodes);
    comm_.group = upload(std::vector<int32_t>(group.begin(), group.end()));
    comm_.groupRanks = static_cast<int32_t>(group.size());
    comm_.member = topology.memberIndex(comm_.rank, NetPath::kRelay);
    wakeProxy_ = proxy.wake;
  }

  template <class Call>
  void enqueue(const Call& call, cudaStream_t stream) {
    const int blocks = call.common.sms > 0 ? std::min(call.common.sms, maxSms_) : comm_.defaultSms;
    const KernelId kernel = chooseKernel(comm_, call);
    latestKernel_ = kKernels[kernel].name;
    if (traces_) logTrace("rank {}: kernel {} on up to {} SMs", comm_.rank, kKernels[kernel].name, blocks);
    if (wakeProxy_) wakeProxy_();  // first, since a launch may block
    const ContextScope scope(device_->context());
    chain_->append(stream, [&] { launch(kernel, comm_, call, {blocks, stream, sharedGpuSms_}); });
  }

  void enqueue(const MaskRequest& request, cudaStream_t stream) {
    const ContextScope scope(device_->context());
    chain_->append(stream, [&] { launchMaskKernel(comm_, request, stream); });
  }

  std::shared_ptr<Device> device_;
  DeviceAllocator allocator_;
  std::optional<CallChain> chain_;  // made and destroyed in the GPU's context
  std::unique_ptr<Memory> tables_;  // each keeps its place, which captured graphs know
  size_t tableBytes_ = 0;
  const int32_t* nodeOfRank_ = nullptr;
  std::function<void()> wakeProxy_;
  DeviceComm comm_{};
  std::atomic<const char*> latestKernel_ = "";
  const bool traces_ = settings::choice("EPCCL_DEBUG") == "trace";  // too slow to ask in each call
  int maxSms_ = 1;
  int sharedGpuSms_ = 0;
};

}  // namespace
}  // namespace gpu

bool hasCudaDevice() {
  int count = 0;
  const cudaError_t result = cudaGetDeviceCount(&count);
  if (result != cudaSuccess) logInfo("no usable GPU: {}", cudaGetErrorString(result));
  return result == cudaSuccess && count > 0;
}

std::unique_ptr<Engine> makeGpuEngine(int device) {
  int count = 0;
  if (const cudaError_t result = cudaGetDeviceCount(&count)) {
    fail(ncclUnhandledCudaError, "no usable GPU ({}); EPCCL_DEVICE=host selects the CPU engine",
         cudaGetErrorString(result));
  }
  if (device == -1) gpu::check(cudaGetDevice(&device), "cudaGetDevice");
  if (device < 0 || device >= count) {
    fail(ncclInvalidArgument, "device {} does not exist: this process sees {} GPU(s)", device, count);
  }
  const auto loadKernels = [](const gpu::DeviceTraits& traits) { gpu::preloadKernels(traits.sharedBytes); };
  return std::make_unique<gpu::GpuEngine>(gpu::Device::open(device, loadKernels));
}

}  // namespace epccl
