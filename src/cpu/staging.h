// The source's side of a dispatch: a ring of records in this rank's workspace, from which its node pulls.
#pragma once

#include "cpu/rows/delivery.h"
#include "cpu/rows/records.h"

namespace epccl::cpu {

class Staging {
 public:
  Staging(Step& step, const DispatchCall& call);

  // The items that need no credit. A call's second half finds them staged by the first.
  void fillRing();

  // Moves one more item along: to its peers through the ring, and to this rank's own rows directly.
  void advance(const Delivery& delivery, Round& round);

 private:
  std::byte* recordOf(int64_t item) const;
  bool isPulled(const SlotRoute& route) const;  // by another rank of this node
  int awaitedReader(int64_t item) const;
  void stage(int64_t item);
  void deliverOwn(int64_t item, const Delivery& delivery) const;

  Step& step_;
  const DispatchCall& call_;
  const Tiling& tiling_;
  RecordWriter records_;
  const int64_t items_;
  int64_t staged_ = 0;
  int64_t delivered_ = 0;
};

}  // namespace epccl::cpu
