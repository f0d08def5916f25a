// A ring of records with one writer and one reader, in which item i takes cell i % depth.
#pragma once

#include "cpu/step/step.h"

namespace epccl::cpu {

class Ring {
 public:
  // The proxy writes one count where a rank writes a signal for each cell.
  enum class Kind { kPair, kRelayed, kLink };
  struct Ends {
    int writer;
    int reader;
  };

  Ring(const Step& step, Kind kind, Ends ends, std::byte* cells, uint32_t depth, Signals ready,
       Signals credits)
      : step_(&step),
        kind_(kind),
        ends_(ends),
        cells_(cells),
        depth_(depth),
        ready_(ready),
        credits_(credits) {}

  int writer() const { return ends_.writer; }
  int reader() const { return ends_.reader; }
  uint32_t depth() const { return depth_; }
  std::byte* record(uint32_t item) const {
    return cells_ + uint64_t{item % depth_} * step_->tiling().recordBytes;
  }

  // ---- For the writer.
  bool hasRoom(uint32_t item) const {
    if (item < depth_) return true;
    if (kind_ == Kind::kLink) return credits_.reaches(0, item - depth_ + 1);
    return credits_.reaches(item % depth_, item - depth_);
  }
  void announce(uint32_t item, bool filled = true) const {
    ready_.post(item % depth_, readyValue(item, kind_ == Kind::kRelayed ? filled : item % depth_));
    if (kind_ == Kind::kLink) step_->wakeProxy();
  }

  // ---- For the reader.
  bool hasArrived(uint32_t item) const {
    return kind_ == Kind::kLink ? ready_.reaches(0, item + 1) : ready_.announces(item % depth_, item);
  }
  bool isFilled(uint32_t item) const {
    return kind_ != Kind::kRelayed || cellOf(ready_.peek(item % depth_)) != 0;
  }
  void release(uint32_t item) const {
    credits_.post(item % depth_, item);
    if (kind_ == Kind::kLink) step_->wakeProxy();
  }

 private:
  const Step* step_;
  Kind kind_;
  Ends ends_;
  std::byte* cells_;
  uint32_t depth_;
  Signals ready_;
  Signals credits_;
};

}  // namespace epccl::cpu
