// A rank is sent only what its call waits for: no credit that it can do without, and no sign of life. So when
// its last call ends nothing is on its way to it, and it may exit. A TCP socket that closes with unread bytes
// is reset, which would lose what the kernel has yet to deliver.
#include "proxy/progress.h"

#include <algorithm>

#include "base/error.h"

namespace epccl::proxy {
namespace {

constexpr uint32_t kLongestRunBytes = 512 << 10;
constexpr uint32_t kRunsInARing = 4;
static_assert(kLongestRunBytes <= net::kLargestPut && kMaxMailboxDepth < RunTag::kFirsts &&
              kBanks < RunTag::kSteps);

int sendingShare(const Link& link, const RingShape& shape) {
  return shape.fromRelays != 0 ? link.relayShare : link.viaShare;
}
int receivingShare(const Link& link, const RingShape& shape) {
  return shape.fromRelays != 0 ? link.viaShare : link.relayShare;
}

}  // namespace

uint32_t runItems(const RingShape& shape) {
  return std::max(1U,
                  std::min(shape.depth / kRunsInARing, kLongestRunBytes / std::max(shape.recordBytes, 1U)));
}

ProxyProgress::ProxyProgress(int rank, const Topology& topology, const WorkspaceMap& map, std::byte* signals,
                             uint32_t firstStep, net::Rma& endpoint)
    : rank_(rank),
      topology_(topology),
      layout_{map},
      signals_(layout_, signals, firstStep),
      endpoint_(endpoint),
      nextStep_(firstStep),
      peers_(map.ranks) {
  for (const NetPath path : {NetPath::kRelay, NetPath::kDirect}) {
    parties_[static_cast<int>(path)] = {findParties(path, false), findParties(path, true)};
  }
  for (Step& step : steps_) step.number = firstStep - kBanks;
}

// Each rank starts with its neighbour, so that no rank is everyone's first.
ProxyProgress::Parties ProxyProgress::findParties(NetPath path, bool fromRelays) const {
  Parties parties;
  for (int distance = 1; distance < topology_.ranks(); ++distance) {
    const int peer = (rank_ + distance) % topology_.ranks();
    const Link link = topology_.link(rank_, peer, path);
    if (!link.isRemote()) continue;
    const bool isOurVia = link.via == peer;
    const bool isRelayedHere = link.relay == rank_;
    if (isOurVia || (fromRelays && isRelayedHere)) parties.addressed.push_back(peer);
    if (isRelayedHere || (fromRelays && isOurVia)) parties.awaited.push_back(peer);
  }
  return parties;
}

const ProxyProgress::Parties& ProxyProgress::partiesOf(const RingShape& shape) const {
  return parties_.at(static_cast<uint32_t>(shape.path)).at(shape.fromRelays);
}

bool ProxyProgress::fitsBank(const RingShape& shape, int share) const {
  const uint64_t shareBytes = uint64_t{shape.depth} * shape.recordBytes;
  return shareBytes != 0 && shape.depth <= layout_.map.mailboxDepth &&
         (share + 1) * shareBytes <= layout_.map.linkBankBytes;
}

ProxyProgress::Exchange& ProxyProgress::exchange(int peer, uint32_t step) {
  Exchange& found = peers_[peer].exchanges[step % kBanks];
  if (found.step != step) found = {.step = step};
  return found;
}

void ProxyProgress::send(int peer, const ControlMessage& message) {
  writeControl(message, controlBytes_);
  endpoint_.sendControl(peer, controlBytes_);
  ++peers_[peer].queued;
}

// ---- From the engine

bool ProxyProgress::collect() {
  bool moved = beginStep();
  for (uint32_t number = nextStep_ - kBanks; number != nextStep_; ++number) {
    Step& step = steps_[number % kBanks];
    if (!step.running) continue;
    moved |= std::erase_if(step.unstarted,
                           [&](int peer) { return isDropped(peer) || sendStart(step, peer); }) != 0;
    std::erase_if(step.sending, [&](int peer) {
      moved |= sendRuns(step, peer);
      const Outbound& out = exchange(peer, number).out;
      return isDropped(peer) || out.sent == out.items;
    });
  }
  std::erase_if(pendingCredits_, [&](const PendingCredit& pending) {
    const Exchange& found = peers_[pending.peer].exchanges[pending.step % kBanks];
    if (isDropped(pending.peer) || found.step != pending.step) return true;
    moved |= sendCredit(pending);
    return found.in.credited == found.in.items - found.in.depth;
  });
  return moved;
}

bool ProxyProgress::beginStep() {
  std::array<uint32_t, kCallWords> words{};
  for (int word = 0; word < kCallWords; ++word) {
    const std::optional<uint32_t> value = signals_.valueAt(layout_.call(nextStep_, word), nextStep_);
    if (!value) return false;
    words[word] = *value;
  }
  Step& step = steps_[nextStep_ % kBanks];
  awaited_[nextStep_ % kBanks] = false;
  step.running = true;
  step.number = nextStep_++;
  step.shape = {static_cast<NetPath>(words[kCallPath]), words[kCallFromRelays], words[kCallRecordBytes],
                words[kCallDepth]};
  step.run = runItems(step.shape);
  step.counts = words[kCallCounts];
  const Parties& parties = partiesOf(step.shape);
  step.unstarted = parties.addressed;
  step.unheard = parties.awaited;
  step.sending.clear();
  step.mark.reset();
  for (const int peer : parties.addressed) {
    if (isDropped(peer)) signals_.post(layout_.credited(step.number, peer), step.number, INT32_MAX);
  }
  for (const int peer : parties.awaited) {
    if (isDropped(peer)) recordMissedStep(peer, step.number);
  }
  // Steps wrap, so nothing that is tagged with one may be left alone for ever.
  signals_.scrub(step.number);
  exchange(static_cast<int>(step.number / kBanks % peers_.size()), step.number);
  return true;
}

bool ProxyProgress::readBoxes(const Step& step, std::span<const int> group) {
  boxWords_.clear();
  for (const int member : group) {
    for (int word = 0; word < kHeaderFields + static_cast<int>(step.counts); ++word) {
      const std::optional<uint32_t> value = signals_.valueAt(
          word < kHeaderFields ? layout_.map.header(step.number, member, word)
                               : layout_.map.count(step.number, member, word - kHeaderFields),
          step.number);
      if (!value) return false;
      boxWords_.push_back(*value);
    }
  }
  return true;
}

bool ProxyProgress::sendStart(Step& step, int peer) {
  const auto linkWord = [&](int word) {
    return signals_.valueAt(layout_.map.header(step.number, peer, word), step.number);
  };
  const std::optional<uint32_t> items = linkWord(kLinkItems);
  const std::optional<uint32_t> lastBytes = linkWord(kLinkLastBytes);
  const NetPath path = step.shape.path;
  const Link link = topology_.link(rank_, peer, path);
  const std::span<const int> group =
      topology_.groupOf(peer, path).first(link.via == peer ? topology_.groupOf(peer, path).size() : 0);
  if (!items || !lastBytes || !readBoxes(step, group)) return false;

  if (*items != 0) {
    if (!fitsBank(step.shape, sendingShare(link, step.shape)) || *lastBytes > step.shape.recordBytes) {
      fail(ncclInternalError, "the items of step {} for rank {} do not fit their ring", step.number, peer);
    }
    step.sending.push_back(peer);
    // A relay's rows wait for other ranks.
    if (*items <= step.run && topology_.groupOf(rank_, path).size() == 1) endpoint_.expectPut(peer);
  }
  const uint64_t shareBytes = uint64_t{step.shape.depth} * step.shape.recordBytes;
  exchange(peer, step.number).out = {
      .items = *items,
      .lastBytes = *lastBytes,
      .from = layout_.outbound(step.number) + shareBytes * sendingShare(link, step.shape),
      .to = layout_.inbound(step.number) +
            shareBytes * receivingShare(topology_.link(peer, rank_, path), step.shape)};
  send(peer,
       {.kind = ControlMessage::kStart,
        .step = step.number,
        .start = {step.shape, *items, static_cast<uint32_t>(group.size()), step.counts},
        .boxes = {reinterpret_cast<const char*>(boxWords_.data()), boxWords_.size() * sizeof(uint32_t)}});
  return true;
}

bool ProxyProgress::sendRuns(const Step& step, int peer) {
  const RingShape& shape = step.shape;
  Outbound& out = exchange(peer, step.number).out;
  const uint32_t before = out.sent;
  while (out.sent < out.items) {
    const uint32_t cell = out.cell;
    const uint32_t longest = std::min({step.run, shape.depth - cell, out.items - out.sent});
    uint32_t run = 0;
    while (run < longest && isReady(signals_.load(layout_.map.ready(step.number, peer, cell + run)),
                                    step.number, out.sent + run)) {
      ++run;
    }
    if (run == 0) break;

    const uint64_t offset = uint64_t{cell} * shape.recordBytes;
    const uint32_t bytes =
        (run - 1) * shape.recordBytes + (out.sent + run == out.items ? out.lastBytes : shape.recordBytes);
    if (!endpoint_.put(peer,
                       {out.from + offset, out.to + offset, bytes, RunTag::of(step.number, out.sent, run)}))
      break;
    ++peers_[peer].queued;
    out.sent += run;
    out.cell = cell + run < shape.depth ? cell + run : 0;
  }
  return out.sent != before;
}

// A run is shorter than the ring, so holding credits back never keeps the oldest unread item from being sent.
bool ProxyProgress::sendCredit(const PendingCredit& pending) {
  Inbound& in = exchange(pending.peer, pending.step).in;
  const uint32_t needed = in.items - in.depth;
  const uint32_t before = in.read;
  while (in.read < std::min(needed, in.arrived) &&
         isCredited(signals_.load(layout_.map.credit(pending.step, pending.peer, in.read % in.depth)),
                    pending.step, in.read)) {
    ++in.read;
  }
  if (in.read == needed || in.read - in.credited >= in.run) {
    send(pending.peer,
         {.kind = ControlMessage::kCredit, .step = pending.step, .count = in.read - in.credited});
    in.credited = in.read;
  }
  return in.read != before;
}

// A step start may carry nothing that the engine waits for, so it is awaited here.
bool ProxyProgress::finishSteps() {
  bool moved = false;
  for (Step& step : steps_) {
    if (!step.running || !step.unstarted.empty() || !step.sending.empty()) continue;
    if (!step.mark) step.mark = endpoint_.mark();
    while (!step.unheard.empty() &&
           (isDropped(step.unheard.back()) || exchange(step.unheard.back(), step.number).in.started)) {
      step.unheard.pop_back();
    }
    if (!step.unheard.empty() || !endpoint_.drainedUpTo(*step.mark)) continue;
    step.running = false;
    signals_.post(layout_.flushed(step.number), step.number, 1);
    moved = true;
  }
  return moved;
}

// ---- From the peers

// The two latest steps may be unfinished here, and a peer that has finished them may begin two more.
void ProxyProgress::checkStep(uint32_t step) const {
  if (step - (nextStep_ - EPCCL_SPLIT_DEPTH) >= kBanks)
    fail(ncclRemoteError, "it sent a message of step {} to a rank whose next step is {}", step,
         nextStep_.load());
}

// Credits add up, so their order does not matter, and a call that has all it needs has had every one.
void ProxyProgress::deliver(int peer, const ControlMessage& message) {
  checkStep(message.step);
  if (message.kind == ControlMessage::kStart) return takeStart(peer, message);
  Outbound& out = exchange(peer, message.step).out;
  if (message.count == 0 || message.count > out.sent - out.credited) {
    fail(ncclRemoteError, "it credited {} items in step {}, of {} that were due", message.count, message.step,
         out.sent - out.credited);
  }
  out.credited += message.count;
  signals_.post(layout_.credited(message.step, peer), message.step, out.credited);
}

void ProxyProgress::deliverRun(int peer, uint32_t tag) {
  const auto run = std::bit_cast<RunTag>(tag);
  const uint32_t oldest = nextStep_ - EPCCL_SPLIT_DEPTH;
  const uint32_t step = oldest + (run.step - oldest) % RunTag::kSteps;
  checkStep(step);
  Exchange& found = exchange(peer, step);
  const uint32_t gap = (run.first - found.in.arrived) % RunTag::kFirsts;
  if (run.items != 0 && gap == 0 && found.in.started) return takeRuns(peer, found, run.items);
  const uint32_t depth = found.in.started ? found.in.depth : kMaxMailboxDepth;
  if (run.items == 0 || gap + run.items > depth ||
      !found.early.emplace(found.in.arrived + gap, uint32_t{run.items}).second) {
    fail(ncclRemoteError, "it put {} items in step {} where none were due", uint32_t{run.items}, step);
  }
}

// The next `items` have arrived. The engine is told only of those before which none is missing.
void ProxyProgress::takeRuns(int peer, Exchange& found, uint32_t items) {
  Inbound& in = found.in;
  uint64_t arrived = uint64_t{in.arrived} + items;
  for (; !found.early.empty() && found.early.begin()->first == arrived;
       found.early.erase(found.early.begin()))
    arrived += found.early.begin()->second;
  const uint64_t most = std::min<uint64_t>(in.items, uint64_t{in.credited} + in.depth);
  if (arrived > most || (!found.early.empty() && found.early.begin()->first < arrived)) {
    fail(ncclRemoteError, "it put items in step {} twice, or more than the {} possible", found.step, most);
  }
  if (arrived == in.arrived) return;
  in.arrived = static_cast<uint32_t>(arrived);
  signals_.post(layout_.arrived(found.step, peer), found.step, in.arrived);
}

// The sender's shape counts, not ours: ranks that disagree must still get the headers that tell them so.
void ProxyProgress::takeStart(int peer, const ControlMessage& message) {
  const auto& [shape, items, boxes, counts] = message.start;
  const Link link = topology_.link(rank_, peer, shape.path);
  const auto members = static_cast<int>(topology_.groupOf(rank_, shape.path).size());
  const bool maySend = shape.fromRelays != 0 ? link.via == peer : link.relay == rank_;
  Exchange& found = exchange(peer, message.step);
  Inbound& in = found.in;
  if (in.started || static_cast<int>(boxes) != (link.relay == rank_ ? members : 0) ||
      counts > layout_.map.countsStride ||
      (items != 0 && !(maySend && fitsBank(shape, receivingShare(link, shape))))) {
    fail(ncclRemoteError, "it started step {} with {} items and {} headers, which do not fit", message.step,
         items, boxes);
  }
  in = {.started = true, .depth = shape.depth, .run = runItems(shape), .items = items};
  if (message.step - nextStep_ < EPCCL_SPLIT_DEPTH) awaited_[message.step % kBanks] = true;
  if (items > shape.depth) pendingCredits_.push_back({peer, message.step});

  const int self = topology_.memberIndex(rank_, shape.path);
  for (uint32_t turn = 1; turn <= boxes; ++turn) {  // our own box comes last, and stands for all
    const auto member = static_cast<int>((self + turn) % boxes);
    const int box = member == self ? peer : topology_.ranks() + relayPair(link, members, member);
    const size_t first = member * message.start.boxWords();
    for (int expert = 0; expert < static_cast<int>(counts); ++expert) {
      signals_.post(layout_.count(message.step, box, expert), message.step,
                    message.boxWord(first + kHeaderFields + expert));
    }
    static_assert(kFieldHigh == kHeaderFields - 1, "it is written last");
    for (int field = 0; field < kHeaderFields; ++field) {
      signals_.post(layout_.header(message.step, box, field), message.step, message.boxWord(first + field));
    }
  }
  takeRuns(peer, found, 0);
}

void ProxyProgress::drop(int peer) {
  peers_[peer].dropped = true;
  for (uint32_t number = nextStep_ - EPCCL_SPLIT_DEPTH; number != nextStep_; ++number) {
    const Step& step = steps_[number % kBanks];
    if (step.number != number) continue;  // it lies before the first
    signals_.post(layout_.credited(number, peer), number, INT32_MAX);
    const std::vector<int>& awaited = partiesOf(step.shape).awaited;
    if (std::ranges::find(awaited, peer) != awaited.end()) recordMissedStep(peer, number);
  }
}

void ProxyProgress::recordMissedStep(int peer, uint32_t step) {
  const Inbound& in = exchange(peer, step).in;
  if (!missedStep(peer) && (!in.started || in.arrived != in.items)) peers_[peer].missedStep = step;
}

std::optional<uint32_t> ProxyProgress::missedStep(int peer) const {
  const int64_t step = peers_[peer].missedStep;
  return step < 0 ? std::nullopt : std::optional(static_cast<uint32_t>(step));
}

}  // namespace epccl::proxy
