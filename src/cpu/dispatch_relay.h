// The part of a dispatch that crosses nodes. Each class has nothing to do on one node.
#pragma once

#include <functional>

#include "cpu/channel/cursors.h"
#include "cpu/rows/delivery.h"
#include "cpu/rows/records.h"

namespace epccl::cpu {

// Stages each token once for every link that wants it. Each link goes at its own pace.
class LinkStaging {
 public:
  LinkStaging(Step& step, const DispatchCall& call);  // stages the items that need no credit

  void advance(Round& round) { writer_.advance(round); }

 private:
  void listTokens(const Step& step, const PlanView& plan);

  RecordWriter records_;
  std::vector<std::vector<int32_t>> tokens_;  // [R] of each link, in order
  RingWriter<std::function<bool(int, uint32_t, std::byte*)>> writer_;
};

// Stages again, for the whole group, what comes from the sources that this rank relays for.
class Relay {
 public:
  Relay(Step& step, const DispatchCall& call);  // the headers must have arrived

  void advance(Round& round);

 private:
  struct Source : RingCursor {
    std::vector<Ring> members;
  };

  int pass(const Source& source);

  Step& step_;
  const DispatchCall& call_;
  std::vector<Source> sources_;
};

// Reads the records of sources on other nodes: from their relays, or from the network if this rank is alone.
class LinkPuller {
 public:
  LinkPuller(Step& step, const DispatchCall& call);  // the headers must have arrived

  void advance(const Delivery& delivery, Round& round);

 private:
  void deliver(const RingCursor& source, const Delivery& delivery);

  Step& step_;
  const DispatchCall& call_;
  std::vector<RingCursor> sources_;
};

}  // namespace epccl::cpu
