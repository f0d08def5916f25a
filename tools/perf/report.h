#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "perf/measure.h"

namespace epccl::perf {

struct Result {
  std::string_view op;
  int64_t bytes = 0;  // of a rank's input
  int64_t tokens = 0;
  std::optional<epcclLayout_t> layout;
  int sms = 0;
  Measurement measured;
  std::optional<Measurement> nccl;
  double bareTime = 0;  // of the transport alone, for the same bytes

  [[nodiscard]] int64_t wrong() const {
    return measured.wrong.value_or(0) + (nccl ? nccl->wrong.value_or(0) : 0);
  }
};

// Prints the table as results arrive, and keeps the JSON file up to date, so that a failed run loses nothing.
class Report {
 public:
  Report(const Rank& rank, const Options& options, double copyRate);

  void setNcclTransport(std::string transport) { ncclTransport_ = std::move(transport); }
  void add(const Result& result);
  void finish() const;

 private:
  void printHeader() const;
  void printRow(const Result& result) const;
  void writeJson() const;

  const Rank& rank_;
  const Options& options_;
  double copyRate_;
  std::string ncclTransport_;
  std::vector<Result> results_;
};

}  // namespace epccl::perf
