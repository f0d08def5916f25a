// A relay's part in a combine: it adds its group's sums for each token of another node, and sends one row.
#pragma once

#include "cpu/channel/cursors.h"
#include "cpu/simd/row_kernels.h"

namespace epccl::cpu {

class RelaySums {
 public:
  RelaySums(Step& step, const CombineCall& call);

  void advance(Round& round);

 private:
  struct Source : RingCursor {
    std::vector<Ring> members;
  };

  int pass(const Source& source);
  void sum(const Source& source);

  Step& step_;
  const CombineCall& call_;
  const RowKernels& kernels_;
  std::vector<Source> sources_;
  std::vector<Term> terms_;
};

}  // namespace epccl::cpu
