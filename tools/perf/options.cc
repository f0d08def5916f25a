#include "perf/options.h"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <array>
#include <climits>

#include "base/error.h"
#include "base/settings.h"
#include "base/text.h"

namespace epccl::perf {
namespace {

template <typename Id>
struct Named {
  std::string_view name;
  Id id;
};

constexpr auto kTypes = std::to_array<DataType>({{"bfloat16", ncclBfloat16, 2},
                                                 {"half", ncclFloat16, 2},
                                                 {"float", ncclFloat32, 4},
                                                 {"double", ncclFloat64, 8},
                                                 {"int8", ncclInt8, 1},
                                                 {"uint8", ncclUint8, 1},
                                                 {"int32", ncclInt32, 4},
                                                 {"uint32", ncclUint32, 4},
                                                 {"int64", ncclInt64, 8},
                                                 {"uint64", ncclUint64, 8}});
constexpr auto kLayouts = std::to_array<Named<epcclLayout_t>>(
    {{"rank", epcclRankMajor}, {"expert", epcclExpertMajor}, {"masked", epcclMasked}});
constexpr auto kRoutings =
    std::to_array<Named<reference::Distribution>>({{"uniform", reference::Distribution::kUniform},
                                                   {"skewed", reference::Distribution::kSkewed},
                                                   {"grouped", reference::Distribution::kGrouped}});
constexpr auto kFormats = std::to_array<Named<epcclQuantize_t>>({{"fp8", epcclQuantizeFp8Per128},
                                                                 {"fp8-token", epcclQuantizeFp8PerToken},
                                                                 {"mxfp8", epcclQuantizeMxfp8},
                                                                 {"nvfp4", epcclQuantizeNvfp4}});
constexpr auto kDevices = std::to_array<Named<epcclDevice_t>>(
    {{"auto", epcclDeviceAuto}, {"cuda", epcclDeviceCuda}, {"host", epcclDeviceHost}});
constexpr auto kOps = std::to_array<Named<bool>>({{"moe", false}, {"alltoallv", true}});
constexpr auto kBaselines = std::to_array<Named<bool>>({{"nccl", true}});

constexpr int64_t kMostBytes = int64_t{1} << 40;
constexpr size_t kMostSizes = 100000;

// The nccl-tests way to name a sweep.
struct SizeRange {
  int64_t first = 32 << 20;
  int64_t last = 32 << 20;
  int64_t step = 1 << 20;
  int factor = 1;

  [[nodiscard]] std::vector<int64_t> sizes() const {
    if (first > last) fail(ncclInvalidArgument, "-b {} is larger than -e {}", first, last);
    std::vector<int64_t> all;
    for (int64_t size = first; size <= last;
         size = factor > 1 ? std::max<int64_t>(size * factor, 1) : size + step) {
      if (all.size() == kMostSizes) {
        fail(ncclInvalidArgument, "-b and -e span more than {} sizes; raise -i or -f", kMostSizes);
      }
      all.push_back(size);
    }
    return all;
  }
};

int64_t inRange(std::optional<int64_t> value, std::string_view text, int64_t least, int64_t most) {
  if (!value || *value < least || *value > most) {
    fail(ncclInvalidArgument, "'{}' is not a whole number from {} to {}", text, least, most);
  }
  return *value;
}

template <typename Table>
const auto& lookUp(const Table& table, std::string_view text) {
  const std::string name = lowerCase(trim(text));
  std::string names;
  for (const auto& entry : table) {
    if (entry.name == name) return entry;
    names += (names.empty() ? "" : ", ") + std::string(entry.name);
  }
  fail(ncclInvalidArgument, "'{}' is not one of {}", text, names);
}

template <typename Table, typename Id>
std::string_view nameIn(const Table& table, Id id) {
  return std::ranges::find_if(table, [&](const auto& entry) { return entry.id == id; })->name;
}

// A reader stores an argument's value, or throws.
using Reader = std::function<void(std::string_view)>;

template <typename T>
Reader integer(T& value, int64_t least, int64_t most = INT_MAX) {
  return [&value, least, most](std::string_view text) {
    value = static_cast<T>(inRange(parseInteger(text), text, least, most));
  };
}

Reader bytes(int64_t& value, int64_t least) {
  return
      [&value, least](std::string_view text) { value = inRange(parseBytes(text), text, least, kMostBytes); };
}

template <typename T, typename Table>
Reader choice(T& value, const Table& table) {
  return [&value, &table](std::string_view text) { value = lookUp(table, text).id; };
}

// `readerFor` makes the reader of one element.
template <typename T, typename ReaderFor>
Reader list(std::vector<T>& values, ReaderFor readerFor) {
  return [&values, readerFor](std::string_view text) {
    values.clear();
    for (std::string_view piece : split(text, ',')) readerFor(values.emplace_back())(piece);
    if (values.empty()) fail(ncclInvalidArgument, "the list is empty");
  };
}

class Parser {
 public:
  Parser() {
    app_.get_formatter()->column_width(32);
    app_.footer("Exit status: 0 success, 1 a failed call, 6 bad usage, 7 wrong data.");
    addRankOptions();
    addSweepOptions();
    addMoeOptions();
    addLoopOptions();
  }

  std::optional<Options> parse(int argc, const char* const* argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::CallForHelp&) {
      fmt::print("{}", app_.help());
      return std::nullopt;
    } catch (const CLI::ParseError& error) {
      fail(ncclInvalidArgument, "{}", error.what());
    }
    resolveRanks();
    resolveSweep();
    if (fp8_ && !given("--quantize")) options_.quantize = epcclQuantizeFp8Per128;
    refuseContradictions();
    options_.reusePlan |= options_.backward;
    options_.direct |= options_.masking;  // as the library has it
    return options_;
  }

 private:
  void add(const std::string& names, const std::string& value, Reader reader, const std::string& help) {
    const auto read = [names, reader = std::move(reader)](const std::string& text) {
      try {
        reader(text);
      } catch (const Error& error) {
        fail(error.code(), "{}: {}", names, error.what());
      }
    };
    app_.add_option_function<std::string>(names, read, help)
        ->type_name(value)
        ->group(group_)
        ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  }

  void addFlag(const std::string& name, bool& value, const std::string& help) {
    app_.add_flag_callback(
            name, [&value] { value = true; }, help)
        ->group(group_);
  }

  [[nodiscard]] bool given(const std::string& name) const { return app_.count(name) > 0; }

  void addRankOptions() {
    group_ = "Ranks (or start it with mpirun, srun or torchrun --no-python)";
    add("--ranks", "N", integer(ranks_, 1, EPCCL_MAX_RANKS),
        "start local processes that hold N ranks in all");
    add("-t,--nthreads", "N", integer(threads_, 1, EPCCL_MAX_RANKS), "a process holds -t x -g ranks (1)");
    add("-g,--ngpus", "N", integer(gpus_, 1, EPCCL_MAX_RANKS),
        "each has a thread, and the next GPU in turn (1)");
    add("--nodes", "N", integer(options_.nodes, 1, EPCCL_MAX_RANKS),
        "split the ranks into N nodes, joined by the network");
    add("--port", "N", integer(options_.port, 1, UINT16_MAX), "where the processes of srun or torchrun meet");
    add("--device", "NAME", choice(options_.device, kDevices), "cuda, host or auto (auto)");
    const auto seconds = [this](std::string_view text) {
      options_.timeoutSeconds = parseSeconds(text).value_or(0);
      if (options_.timeoutSeconds <= 0)
        fail(ncclInvalidArgument, "'{}' is not a time such as 30 or 2min", text);
    };
    add("-T,--timeout", "SECONDS", seconds, "bounds every wait for a peer (EPCCL_TIMEOUT)");
  }

  void addSweepOptions() {
    group_ = "Sweep";
    add("--op", "NAME", choice(options_.allToAll, kOps),
        "moe (dispatch, combine and both) or alltoallv (moe)");
    add("-b,--minbytes", "SIZE", bytes(range_.first, 0), "a rank's smallest input, as 4096, 64K or 1G (32M)");
    add("-e,--maxbytes", "SIZE", bytes(range_.last, 0), "its largest (32M)");
    add("-i,--stepbytes", "SIZE", bytes(range_.step, 1), "added between sizes (1M)");
    add("-f,--stepfactor", "N", integer(range_.factor, 1, 1 << 20), "multiplies the size instead");
    add(
        "-d,--datatype", "TYPE", [this](std::string_view text) { options_.type = lookUp(kTypes, text); },
        "bfloat16, half or float; for alltoallv also double and integers (bfloat16)");
    add("--routing", "NAME", choice(options_.routing, kRoutings), "uniform, skewed or grouped (uniform)");
    add("--compare", "nccl", choice(options_.compareNccl, kBaselines),
        "also time the same work done with ncclSend and ncclRecv");
  }

  void addMoeOptions() {
    group_ = kMoeGroup;
    add("--tokens", "LIST", list(options_.tokens, [](int64_t& value) { return integer(value, 0); }),
        "tokens a rank, as 1,32,4096, instead of -b and -e");
    add("--layout", "LIST", list(options_.layouts, [](auto& value) { return choice(value, kLayouts); }),
        "rank, expert or masked; the last two combine with weights (rank)");
    add("--sms", "LIST", list(options_.sms, [](int& value) { return integer(value, 0); }),
        "SM budgets of a rank; 0 is the library's choice (0)");
    add("--hidden", "N", integer(options_.hidden, 1), "elements in a row (7168)");
    add("--experts", "N", integer(options_.experts, 1, EPCCL_MAX_EXPERTS), "experts over all ranks (256)");
    add("--topk", "N", integer(options_.topk, 1, EPCCL_MAX_TOPK), "experts a token (8)");
    add("--max-tokens", "N", integer(options_.maxTokens, 1), "the plans' bound on tokens a rank (the batch)");
    add("--replicas", "N", integer(options_.replicas, 0, EPCCL_MAX_EXPERTS),
        "balance each step, with N spare places a rank (0)");
    add("--intermediate", "N", integer(options_.intermediate, 1),
        "with --replicas: an expert is 3 x N rows (2048)");
    addFlag("--reuse-plan", options_.reusePlan, "route once instead of in every dispatch");
    add("--quantize", "NAME", choice(options_.quantize, kFormats),
        "in dispatch: fp8, with a scale per 128 channels, fp8-token, mxfp8 or nvfp4");
    addFlag("--fp8", fp8_, "the same as --quantize fp8");
    addFlag("--swizzle", options_.swizzle,
            "deliver the scales of mxfp8 or nvfp4 as Blackwell's GEMMs read them");
    addFlag("--fp8-combine", options_.fp8Combine, "send each rank's sums back in FP8");
    addFlag("--counters", options_.counters, "give combine a counter for each 64 rows, raised beforehand");
    addFlag("--weighted", options_.weighted, "combine with weights in rank-major layout too");
    addFlag("--bias", options_.bias, "add a bias in combine");
    addFlag("--backward", options_.backward, "time the backward passes, with the weights' gradients");
    addFlag("--registered", options_.registered, "dispatch into epcclMemAlloc memory");
    addFlag("--in-place", options_.inPlace, "combine from epcclMemAlloc memory");
    addFlag("--direct", options_.direct, "across nodes, send to each rank instead of a relay");
    addFlag("--split", options_.split, "make each call in two halves");
    addFlag("--token-weights", options_.tokenWeights, "combine with weights from the tokens' ranks");
    addFlag("--masking", options_.masking, "create the communicator with masking on");
    addFlag("--waits", options_.waits, "print how long each rank waited for each other one");
  }

  void addLoopOptions() {
    group_ = "Timing and output";
    add("-n,--iters", "N", integer(options_.iterations, 1), "timed calls (20)");
    add("-w,--warmup_iters", "N", integer(options_.warmups, 0), "calls before those (5)");
    add("-c,--check", "N", integer(options_.checks, 0), "calls whose every element is checked (1)");
    add("-G,--cudagraph", "N", integer(options_.graphLaunches, 0),
        "capture the timed calls in one graph and launch it N times (0)");
    const auto path = [this](std::string_view text) {
      if (text.empty()) fail(ncclInvalidArgument, "the file name is empty");
      options_.jsonPath = text;
    };
    add("-J,--output_file", "FILE", path, "also write the results as JSON");
  }

  void resolveRanks() {
    options_.ranksPerProcess = threads_ * gpus_;
    if (options_.ranksPerProcess > EPCCL_MAX_RANKS) {
      fail(ncclInvalidArgument, "-t {} x -g {} is more than {} ranks", threads_, gpus_, EPCCL_MAX_RANKS);
    }
    if (ranks_ % options_.ranksPerProcess != 0) {
      fail(ncclInvalidArgument, "--ranks {} is not a multiple of -t x -g, which is {}", ranks_,
           options_.ranksPerProcess);
    }
    options_.processes = ranks_ / options_.ranksPerProcess;
  }

  void resolveSweep() {
    if (given("--tokens")) {
      for (const char* name : {"-b", "-e", "-i", "-f"}) {
        if (given(name)) fail(ncclInvalidArgument, "--tokens and {} both set the sizes; give one", name);
      }
      return;
    }
    if (!given("-e")) range_.last = std::max(range_.last, range_.first);
    if (!given("-b")) range_.first = std::min(range_.first, range_.last);
    options_.sizes = range_.sizes();
    for (int64_t size : options_.sizes) {
      const int64_t tokens = size / options_.rowBytes();
      if (options_.tokens.empty() || options_.tokens.back() != tokens) options_.tokens.push_back(tokens);
    }
  }

  void refuseTogether(const char* name, std::initializer_list<const char*> others) const {
    for (const char* other : others) {
      if (given(name) && given(other)) fail(ncclInvalidArgument, "{} does not go with this {}", name, other);
    }
  }

  void refuseContradictions() const {
    if (options_.allToAll) {
      for (const CLI::Option* option : app_.get_options()) {
        // The all-to-all has no budget of its own, so --sms sets the communicator's.
        if (option->get_group() == kMoeGroup && option->count() > 0 && option->get_name() != "--sms") {
          fail(ncclInvalidArgument, "{} does not apply to --op alltoallv", option->get_name());
        }
      }
      if (options_.sms.size() > 1) fail(ncclInvalidArgument, "--op alltoallv takes one value of --sms");
      return;
    }
    const DataType& type = options_.type;
    if (type.id != ncclBfloat16 && type.id != ncclFloat16 && type.id != ncclFloat32) {
      fail(ncclInvalidArgument, "-d {}: combine sums only bfloat16, half and float", type.name);
    }
    if (options_.quantize != epcclQuantizeNone && type.id == ncclFloat32)
      fail(ncclInvalidArgument, "{} needs -d bfloat16 or half", fp8_ ? "--fp8" : "--quantize");
    if (options_.fp8Combine && type.id == ncclFloat32)
      fail(ncclInvalidArgument, "--fp8-combine needs -d bfloat16 or half");
    if (options_.swizzle && options_.quantize != epcclQuantizeMxfp8 &&
        options_.quantize != epcclQuantizeNvfp4)
      fail(ncclInvalidArgument, "--swizzle needs --quantize mxfp8 or nvfp4");
    if (options_.quantize != epcclQuantizeFp8Per128) {
      refuseTogether("--fp8", {"--quantize"});
      refuseTogether("--compare", {"--quantize"});
    }
    refuseTogether("--backward", {"--fp8", "--quantize", "--weighted", "--token-weights"});
    refuseTogether("--compare", {"--backward", "--weighted", "--bias", "--replicas", "--fp8-combine"});
    if (given("--intermediate") && !given("--replicas"))
      fail(ncclInvalidArgument, "--intermediate needs --replicas");
    if (const int64_t most = std::ranges::max(options_.tokens);
        given("--max-tokens") && most > options_.maxTokens)
      fail(ncclInvalidArgument, "--max-tokens {} is less than a batch of {} tokens", options_.maxTokens,
           most);
    if (options_.tokenWeights && !options_.weighted &&
        std::ranges::count(options_.layouts, epcclRankMajor) != 0)
      fail(ncclInvalidArgument,
           "--token-weights needs --layout expert or masked, which combine with weights, or --weighted");
    if (options_.topk > options_.experts) {
      fail(ncclInvalidArgument, "--topk {} is more than --experts {}", options_.topk, options_.experts);
    }
  }

  static constexpr const char* kMoeGroup = "Dispatch and combine";

  CLI::App app_{"Times and checks epccl's calls, in the manner of nccl-tests. Defaults are in parentheses.",
                "epccl-perf"};
  std::string group_;
  Options options_;
  SizeRange range_;
  bool fp8_ = false;
  int ranks_ = 0;
  int threads_ = 1;
  int gpus_ = 1;
};

}  // namespace

std::optional<Options> parseOptions(int argc, const char* const* argv) { return Parser().parse(argc, argv); }

double Options::patienceSeconds() const {
  return timeoutSeconds > 0 ? timeoutSeconds : settings::seconds("EPCCL_TIMEOUT");
}

std::string_view nameOf(epcclLayout_t layout) { return nameIn(kLayouts, layout); }
std::string_view nameOf(epcclQuantize_t quantize) { return nameIn(kFormats, quantize); }
std::string_view nameOf(reference::Distribution routing) { return nameIn(kRoutings, routing); }

}  // namespace epccl::perf
