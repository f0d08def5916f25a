#include "perf/report.h"

#include <fmt/format.h>

#include <cstdio>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace epccl::perf {
namespace {

using Json = nlohmann::ordered_json;

template <typename... Cells>
void printCells(char margin, const Cells&... cells) {
  fmt::print("{}{:>11} {:>11} {:>9} {:>9} {:>6} {:>7} {:>4} {:>10} {:>8} {:>8} {:>7} {:>9} {:>8} {:>8}\n",
             margin, cells...);
}

std::string decimal(double value) {
  return fmt::format("{:.{}f}", value, value < 1000 ? 2 : value < 1e5 ? 1 : 0);
}

std::string networkOf(const RankInfo& info) {
  if (info.nic[0] == 0) return "";
  return fmt::format(", node {} by {}, link rings in {} memory", info.node, info.nic,
                     info.ringsOnGpu ? "GPU" : "host");
}

std::string variantsOf(const Options& options) {
  std::string text;
  const auto add = [&](bool applies, std::string_view words) {
    if (applies) text += fmt::format(", {}", words);
  };
  add(options.reusePlan, "plan reused");
  add(options.backward, "backward passes");
  if (options.quantize != epcclQuantizeNone) add(true, fmt::format("{} dispatch", nameOf(options.quantize)));
  add(options.swizzle, "swizzled scales");
  add(options.fp8Combine, "fp8 combine");
  add(options.counters, "counters");
  add(options.registered, "registered output");
  add(options.inPlace, "combine in place");
  add(options.weighted, "weighted combine");
  add(options.bias, "a bias");
  add(options.split, "split calls");
  add(options.direct, "direct between nodes");
  add(options.tokenWeights, "weights from the tokens");
  add(options.masking, "masking on");
  add(options.replicas != 0, fmt::format("{} spare places a rank", options.replicas));
  add(options.maxTokens != 0, fmt::format("bound of {} tokens", options.maxTokens));
  return text;
}

std::string wrongText(const Measurement& measured) {
  return measured.wrong ? std::to_string(*measured.wrong) : "N/A";
}

template <typename T>
Json orNull(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

void printNetworkLine(const Result& result) {
  const Measurement& measured = result.measured;
  if (measured.netRows != measured.neededNetRows) {
    fmt::print("#   {} rows crossed the network, but the routing needs {}\n", measured.netRows,
               measured.neededNetRows);
  }
  if (measured.netBytes == 0) return;
  const auto rate = [&](double time) { return static_cast<double>(measured.mostNetBytes) / time / 1e3; };
  fmt::print(
      "#   network: {} rows, {} B on the wire ({:+.1f}%) in {} messages; {:.3f} GB/s a rank, {:.0f}% of the "
      "bare transport's {:.3f}\n",
      measured.netRows, measured.wireBytes, 100.0 * measured.wireBytes / measured.netBytes - 100,
      measured.wireMessages, rate(measured.time), 100 * result.bareTime / measured.time,
      rate(result.bareTime));
}

Json toJson(const Result& result) {
  const Measurement& measured = result.measured;
  Json json;
  json["tokens"] = result.layout ? Json(result.tokens) : Json();
  json["op"] = result.op;
  json["size"] = result.bytes;
  json["layout"] = result.layout ? Json(nameOf(*result.layout)) : Json();
  json["sms"] = result.sms;
  json["kernel"] = orNull(measured.kernel);
  json["time_us"] = measured.time;
  json["floor_us"] = measured.floor;
  json["host_us"] = orNull(measured.hostTime);
  json["algbw"] = measured.algorithmBandwidth;
  json["busbw"] = measured.busBandwidth;
  json["nwrong"] = orNull(measured.wrong);
  json["imbalance"] = orNull(measured.imbalance);
  json["peer_rows"] = measured.peerRows;
  json["net_rows"] = measured.netRows;
  json["net_bytes"] = measured.netBytes;
  json["wire_bytes"] = measured.wireBytes;
  json["wire_messages"] = measured.wireMessages;
  json["bare_time_us"] = measured.netBytes > 0 ? Json(result.bareTime) : Json();
  if (result.nccl) {
    json["nccl_time_us"] = result.nccl->time;
    json["nccl_nwrong"] = orNull(result.nccl->wrong);
  }
  return json;
}

}  // namespace

Report::Report(const Rank& rank, const Options& options, double copyRate)
    : rank_(rank), options_(options), copyRate_(copyRate) {
  writeJson();
  printHeader();
}

void Report::printHeader() const {
  fmt::print(
      "# epccl-perf {}.{}.{} nRanks {} nNodes {} warmup iters: {} iters: {} validation: {} graph: {}\n",
      EPCCL_MAJOR, EPCCL_MINOR, EPCCL_PATCH, rank_.count(), rank_.info().nodes, options_.warmups,
      options_.iterations, options_.checks, options_.graphLaunches);
  if (!options_.allToAll) {
    fmt::print("# hidden {}, top-{} of {} experts, {} routing{}\n", options_.hidden, options_.topk,
               options_.experts, nameOf(options_.routing), variantsOf(options_));
  }
  fmt::print("#\n# Using devices\n");
  for (int rank = 0; rank < rank_.count(); ++rank) {
    const RankInfo& info = rank_.infos()[rank];
    fmt::print("#  Rank {:>2} Pid {:>6} on {} {}{}{}\n", rank, info.pid, info.host,
               info.gpu < 0 ? "" : fmt::format("device {:>2} ", info.gpu), info.deviceName, networkOf(info));
  }
  fmt::print(
      "#\n# Workspace {:.1f} MiB a rank. The floor is the least bytes over the copy rate, {:.1f} GB/s read "
      "plus written.\n",
      rank_.info().workspaceBytes / 1048576.0, copyRate_);
  if (rank_.onGpu() && rank_.sharers().size() > 1) {
    fmt::print("# {} ranks share a GPU: times show its memory and SMs, not a link.\n",
               rank_.sharers().size());
  }
  if (rank_.sharesGpuAcrossProcesses() && rank_.device().takesTurns()) {
    fmt::print(
        "# Without MPS their processes take turns, so the times mislead. Use tools/with-mps, or -t.\n");
  }
  fmt::print("#\n");
  printCells('#', "size", "count", "type", "op", "layout", "tokens", "sms", "time", "algbw", "busbw",
             "#wrong", "floor", "ratio", "cputime");
  printCells('#', "(B)", "(elements)", "", "", "", "", "", "(us)", "(GB/s)", "(GB/s)", "", "(us)", "(xfloor)",
             "(us)");
  std::fflush(stdout);
}

void Report::add(const Result& result) {
  results_.push_back(result);
  printRow(result);
  writeJson();
}

void Report::printRow(const Result& result) const {
  const Measurement& measured = result.measured;
  printCells(' ', result.bytes, result.bytes / options_.type.bytes, options_.type.name, result.op,
             result.layout ? nameOf(*result.layout) : "-",
             result.layout ? std::to_string(result.tokens) : "-",
             rank_.onGpu() ? std::to_string(result.sms) : "-", decimal(measured.time),
             decimal(measured.algorithmBandwidth), decimal(measured.busBandwidth), wrongText(measured),
             decimal(measured.floor), measured.floor > 0 ? decimal(measured.time / measured.floor) : "-",
             measured.hostTime ? decimal(*measured.hostTime) : "-");
  if (rank_.onGpu() && measured.kernel) fmt::print("#   kernel: {}\n", *measured.kernel);
  const bool showsImbalance = options_.replicas != 0 || options_.routing != reference::Distribution::kUniform;
  if (showsImbalance && result.op == "dispatch" && measured.imbalance)
    fmt::print("#   imbalance: {:.3f}\n", *measured.imbalance);
  printNetworkLine(result);
  if (result.nccl) {
    fmt::print("#   with NCCL over {}: {} us, {:.2f} x epccl's time, #wrong {}\n", ncclTransport_,
               decimal(result.nccl->time), result.nccl->time / measured.time, wrongText(*result.nccl));
  }
  std::fflush(stdout);
}

void Report::finish() const {
  int64_t wrong = 0;
  double busBandwidth = 0;
  for (const Result& result : results_) {
    wrong += result.wrong();
    busBandwidth += result.measured.busBandwidth / static_cast<double>(results_.size());
  }
  fmt::print(
      "# Out of bounds values : {}\n",
      options_.checks == 0 ? "not checked" : fmt::format("{} {}", wrong, wrong == 0 ? "OK" : "FAILED"));
  fmt::print("# Avg bus bandwidth    : {:g}\n#\n", busBandwidth);
  std::fflush(stdout);
}

void Report::writeJson() const {
  if (options_.jsonPath.empty()) return;
  Json json;
  json["device"] = rank_.onGpu() ? "cuda" : "host";
  json["device_name"] = rank_.device().name();
  json["ranks"] = rank_.count();
  json["nodes"] = rank_.info().nodes;
  json["workspace_bytes"] = rank_.info().workspaceBytes;
  json["copy_rate"] = copyRate_;
  if (!ncclTransport_.empty()) json["nccl_transport"] = ncclTransport_;
  json["results"] = Json::array();
  for (const Result& result : results_) json["results"].push_back(toJson(result));

  std::ofstream file(options_.jsonPath);
  file << json.dump(2) << '\n' << std::flush;
  if (!file) failErrno("cannot write {}", options_.jsonPath);
}

}  // namespace epccl::perf
