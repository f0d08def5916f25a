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

int sendingShare(const Link& link, const StreamShape& shape) {
  return shape.fromRelays != 0 ? link.relayShare : link.viaShare;
}
int receivingShare(const Link& link, const StreamShape& shape) {
  return shape.fromRelays != 0 ? link.viaShare : link.relayShare;
}

}  // namespace

uint32_t runItems(const StreamShape& shape) {
  return std::max(1U,
                  std::min(shape.depth / kRunsInARing, kLongestRunBytes / std::max(shape.recordBytes, 1U)));
}

ProxyProgress::ProxyProgress(int rank, const Topology& topology, const WorkspaceMap& map,
                             std::byte* mailboxes, uint32_t firstStep, net::RmaEndpoint& mesh)
    : rank_(rank),
      topology_(topology),
      port_{map},
      mailboxes_(port_, mailboxes, firstStep),
      mesh_(mesh),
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

const ProxyProgress::Parties& ProxyProgress::partiesOf(const StreamShape& shape) const {
  return parties_.at(static_cast<uint32_t>(shape.path)).at(shape.fromRelays);
}

bool ProxyProgress::fitsBank(const StreamShape& shape, int share) const {
  const uint64_t shareBytes = uint64_t{shape.depth} * shape.recordBytes;
  return shareBytes != 0 && shape.depth <= port_.map.mailboxDepth &&
         (share + 1) * shareBytes <= port_.map.linkBankBytes;
}

ProxyProgress::Exchange& ProxyProgress::exchange(int peer, uint32_t step) {
  Exchange& found = peers_[peer].exchanges[step % kBanks];
  if (found.step != step) found = {.step = step};
  return found;
}

void ProxyProgress::send(int peer, const Note& note) {
  writeNote(note, noteBytes_);
  // Behind a full ring of our own records, a credit would come only once the peer had run dry.
  note.kind == Note::kCredit ? mesh_.urgentNote(peer, noteBytes_) : mesh_.note(peer, noteBytes_);
}

// ---- From the engine

bool ProxyProgress::collect() {
  bool moved = beginStep();
  for (uint32_t number = nextStep_ - kBanks; number != nextStep_; ++number) {
    Step& step = steps_[number % kBanks];
    if (!step.running) continue;
    moved |= std::erase_if(step.unopened, [&](int peer) { return isDropped(peer) || open(step, peer); }) != 0;
    std::erase_if(step.sending, [&](int peer) {
      moved |= sendRuns(step, peer);
      const Outbound& out = exchange(peer, number).out;
      return isDropped(peer) || out.sent == out.items;
    });
  }
  std::erase_if(debts_, [&](const Debt& debt) {
    const Exchange& found = peers_[debt.peer].exchanges[debt.step % kBanks];
    if (isDropped(debt.peer) || found.step != debt.step) return true;
    moved |= sendCredit(debt);
    return found.in.credited == found.in.items - found.in.depth;
  });
  return moved;
}

bool ProxyProgress::beginStep() {
  std::array<uint32_t, kCallWords> words{};
  for (int word = 0; word < kCallWords; ++word) {
    const std::optional<uint32_t> value = mailboxes_.valueAt(port_.call(nextStep_, word), nextStep_);
    if (!value) return false;
    words[word] = *value;
  }
  Step& step = steps_[nextStep_ % kBanks];
  awaited_[nextStep_ % kBanks] = false;
  step.running = true;
  step.number = nextStep_++;
  step.shape = {static_cast<NetPath>(words[kCallPath]), words[kCallFromRelays], words[kCallRecordBytes],
                words[kCallDepth]};
  step.counts = words[kCallCounts];
  const Parties& parties = partiesOf(step.shape);
  step.unopened = parties.addressed;
  step.unheard = parties.awaited;
  step.sending.clear();
  for (const int peer : parties.addressed) {
    if (isDropped(peer)) mailboxes_.post(port_.credited(step.number, peer), step.number, INT32_MAX);
  }
  for (const int peer : parties.awaited) {
    if (isDropped(peer)) noteWhatIsMissed(peer, step.number);
  }
  // Steps wrap, so nothing that is tagged with one may be left alone for ever.
  mailboxes_.scrub(step.number);
  exchange(static_cast<int>(step.number / kBanks % peers_.size()), step.number);
  return true;
}

bool ProxyProgress::readBoxes(const Step& step, std::span<const int> group) {
  boxWords_.clear();
  for (const int member : group) {
    for (int word = 0; word < kHeaderFields + static_cast<int>(step.counts); ++word) {
      const std::optional<uint32_t> value = mailboxes_.valueAt(
          word < kHeaderFields ? port_.map.header(step.number, member, word)
                               : port_.map.count(step.number, member, word - kHeaderFields),
          step.number);
      if (!value) return false;
      boxWords_.push_back(*value);
    }
  }
  return true;
}

bool ProxyProgress::open(Step& step, int peer) {
  const auto streamWord = [&](int word) {
    return mailboxes_.valueAt(port_.map.header(step.number, peer, word), step.number);
  };
  const std::optional<uint32_t> items = streamWord(kLinkItems);
  const std::optional<uint32_t> lastBytes = streamWord(kLinkLastBytes);
  const NetPath path = step.shape.path;
  const Link link = topology_.link(rank_, peer, path);
  const std::span<const int> group =
      topology_.groupOf(peer, path).first(link.via == peer ? topology_.groupOf(peer, path).size() : 0);
  if (!items || !lastBytes || !readBoxes(step, group)) return false;

  if (*items != 0) {
    if (!fitsBank(step.shape, sendingShare(link, step.shape)) || *lastBytes > step.shape.recordBytes) {
      fail(ncclInternalError, "the stream of step {} for rank {} does not fit its ring", step.number, peer);
    }
    step.sending.push_back(peer);
  }
  exchange(peer, step.number).out = {.items = *items, .lastBytes = *lastBytes};
  send(peer,
       {.kind = Note::kOpen,
        .step = step.number,
        .opening = {step.shape, *items, static_cast<uint32_t>(group.size()), step.counts},
        .boxes = {reinterpret_cast<const char*>(boxWords_.data()), boxWords_.size() * sizeof(uint32_t)}});
  return true;
}

bool ProxyProgress::sendRuns(const Step& step, int peer) {
  const StreamShape& shape = step.shape;
  Outbound& out = exchange(peer, step.number).out;
  const uint32_t before = out.sent;
  while (out.sent < out.items) {
    const uint32_t slot = out.sent % shape.depth;
    const uint32_t longest = std::min({runItems(shape), shape.depth - slot, out.items - out.sent});
    uint32_t run = 0;
    while (run < longest && isReady(mailboxes_.load(port_.map.ready(step.number, peer, slot + run)),
                                    step.number, out.sent + run)) {
      ++run;
    }
    if (run == 0) break;

    out.sent += run;
    const auto slotIn = [&](int share) { return (uint64_t{shape.depth} * share + slot) * shape.recordBytes; };
    mesh_.put(
        peer,
        port_.outbound(step.number) + slotIn(sendingShare(topology_.link(rank_, peer, shape.path), shape)),
        port_.inbound(step.number) + slotIn(receivingShare(topology_.link(peer, rank_, shape.path), shape)),
        size_t{run - 1} * shape.recordBytes + (out.sent == out.items ? out.lastBytes : shape.recordBytes));
    send(peer, {.kind = Note::kArrived, .step = step.number, .count = out.sent});
  }
  return out.sent != before;
}

// A run is shorter than the ring, so holding credits back never keeps the oldest unread item from being sent.
bool ProxyProgress::sendCredit(const Debt& debt) {
  Inbound& in = exchange(debt.peer, debt.step).in;
  const uint32_t needed = in.items - in.depth;
  const uint32_t before = in.read;
  while (in.read < std::min(needed, in.arrived) &&
         isCredited(mailboxes_.load(port_.map.credit(debt.step, debt.peer, in.read % in.depth)), debt.step,
                    in.read)) {
    ++in.read;
  }
  if (in.read == needed || in.read - in.credited >= in.run) {
    in.credited = in.read;
    send(debt.peer, {.kind = Note::kCredit, .step = debt.step, .count = in.credited});
  }
  return in.read != before;
}

// An opening may carry nothing that the engine waits for, so it is awaited here.
bool ProxyProgress::finishSteps() {
  bool moved = false;
  for (Step& step : steps_) {
    if (!step.running || !step.unopened.empty() || !step.sending.empty()) continue;
    while (!step.unheard.empty() &&
           (isDropped(step.unheard.back()) || exchange(step.unheard.back(), step.number).in.opened)) {
      step.unheard.pop_back();
    }
    if (!step.unheard.empty() || !mesh_.drained()) continue;
    step.running = false;
    mailboxes_.post(port_.flushed(step.number), step.number, 1);
    moved = true;
  }
  return moved;
}

// ---- From the peers

void ProxyProgress::deliver(int peer, const Note& note) {
  // The two latest steps may be unfinished here, and a peer that has finished them may begin two more.
  if (note.step - (nextStep_ - EPCCL_SPLIT_DEPTH) >= kBanks) {
    fail(ncclRemoteError, "it sent a note of step {} to a rank whose next step is {}", note.step,
         nextStep_.load());
  }
  if (note.kind == Note::kOpen) return takeOpening(peer, note);

  auto& [step, out, in] = exchange(peer, note.step);
  const bool isCredit = note.kind == Note::kCredit;
  uint32_t& count = isCredit ? out.credited : in.arrived;
  const uint64_t most = isCredit ? out.sent : std::min<uint64_t>(in.items, uint64_t{in.credited} + in.depth);
  if (note.count <= count || note.count > most) {
    fail(ncclRemoteError, "it {} {} items in step {}, after {} and with at most {} possible",
         isCredit ? "credited" : "announced", note.count, step, count, most);
  }
  count = note.count;
  mailboxes_.post(isCredit ? port_.credited(step, peer) : port_.arrived(step, peer), step, count);
}

// The sender's shape counts, not ours: ranks that disagree must still get the headers that tell them so.
void ProxyProgress::takeOpening(int peer, const Note& note) {
  const auto& [shape, items, boxes, counts] = note.opening;
  const Link link = topology_.link(rank_, peer, shape.path);
  const auto members = static_cast<int>(topology_.groupOf(rank_, shape.path).size());
  const bool mayStream = shape.fromRelays != 0 ? link.via == peer : link.relay == rank_;
  Inbound& in = exchange(peer, note.step).in;
  if (in.opened || static_cast<int>(boxes) != (link.relay == rank_ ? members : 0) ||
      counts > port_.map.countsStride ||
      (items != 0 && !(mayStream && fitsBank(shape, receivingShare(link, shape))))) {
    fail(ncclRemoteError, "it opened step {} with {} items and {} headers, which do not fit", note.step,
         items, boxes);
  }
  in = {.opened = true, .depth = shape.depth, .run = runItems(shape), .items = items};
  if (note.step - nextStep_ < EPCCL_SPLIT_DEPTH) awaited_[note.step % kBanks] = true;
  if (items > shape.depth) debts_.push_back({peer, note.step});

  const int self = topology_.memberIndex(rank_, shape.path);
  for (uint32_t turn = 1; turn <= boxes; ++turn) {  // our own box comes last, and stands for all
    const auto member = static_cast<int>((self + turn) % boxes);
    const int box = member == self ? peer : topology_.ranks() + relayPair(link, members, member);
    const size_t first = member * note.opening.boxWords();
    for (int expert = 0; expert < static_cast<int>(counts); ++expert) {
      mailboxes_.post(port_.count(note.step, box, expert), note.step,
                      note.boxWord(first + kHeaderFields + expert));
    }
    static_assert(kFieldHigh == kHeaderFields - 1, "it is written last");
    for (int field = 0; field < kHeaderFields; ++field) {
      mailboxes_.post(port_.header(note.step, box, field), note.step, note.boxWord(first + field));
    }
  }
}

void ProxyProgress::drop(int peer) {
  peers_[peer].dropped = true;
  for (uint32_t number = nextStep_ - EPCCL_SPLIT_DEPTH; number != nextStep_; ++number) {
    const Step& step = steps_[number % kBanks];
    if (step.number != number) continue;  // it lies before the first
    mailboxes_.post(port_.credited(number, peer), number, INT32_MAX);
    const std::vector<int>& awaited = partiesOf(step.shape).awaited;
    if (std::ranges::find(awaited, peer) != awaited.end()) noteWhatIsMissed(peer, number);
  }
}

void ProxyProgress::noteWhatIsMissed(int peer, uint32_t step) {
  const Inbound& in = exchange(peer, step).in;
  if (!missedStep(peer) && (!in.opened || in.arrived != in.items)) peers_[peer].missedStep = step;
}

std::optional<uint32_t> ProxyProgress::missedStep(int peer) const {
  const int64_t step = peers_[peer].missedStep;
  return step < 0 ? std::nullopt : std::optional(static_cast<uint32_t>(step));
}

}  // namespace epccl::proxy
