// A relay's part in a combine: it adds its group's sums for each token of another node, and sends one row.
#pragma once

#include "cpu/channel/relay.h"
#include "cpu/rows/combine_rows.h"

namespace epccl::cpu {

class CombineRelay {
 public:
  CombineRelay(Step& step, const CombineCall& call);

  void advance(Round& round);

 private:
  int pass(const RelayedLink& source);
  void sum(const RelayedLink& source);

  Step& step_;
  const CombineCall& call_;
  const SumFormat format_;
  std::vector<RelayedLink> sources_;
  std::vector<Term> terms_;
};

}  // namespace epccl::cpu
