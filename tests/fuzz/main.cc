// Built with libFuzzer (make fuzz):   fuzz_test --target=NAME [libFuzzer's flags] CORPUS_FOLDER
// Built without, a seeded pass:       fuzz_test --target=NAME [INPUT_FILE]
#include <cstdio>
#include <fstream>
#include <iterator>
#include <random>

#include "fuzz/target.h"

namespace epccl::fuzz {
namespace {

const Target* chosen = nullptr;

void start(int argc, char** argv) {
  setenv("EPCCL_SOCKET_IFNAME", "=lo", 1);
  setenv("EPCCL_DEBUG", "none", 1);
  for (const Target* target : {&kText, &kWire, &kProxy, &kVerbs}) {
    if (argc > 1 && argv[1] == "--target=" + std::string(target->name)) chosen = target;
  }
  if (chosen != nullptr) return;
  std::fputs("the first argument must be --target=NAME: text, wire, proxy or verbs\n", stderr);
  std::exit(2);
}

bool accepts(const Parser& parser, std::string_view bytes) {
  try {
    parser.run(bytes);
  } catch (const Error& error) {
    EXPECT(error.code() != ncclSuccess && error.code() != ncclInProgress);
    return false;
  }
  return true;
}

void runInput(std::string_view input) {
  if (!input.empty())
    accepts(chosen->parsers[static_cast<uint8_t>(input[0]) % chosen->parsers.size()], input.substr(1));
}

}  // namespace
}  // namespace epccl::fuzz

using namespace epccl::fuzz;

#ifdef EPCCL_LIBFUZZER

// The seeds follow the wire formats, so they are made anew. Nothing is written if the last argument is a
// file.
extern "C" [[gnu::visibility("default")]] int LLVMFuzzerInitialize(int* argc, char*** argv) {
  start(*argc, *argv);
  int count = 0;
  for (size_t parser = 0; parser < chosen->parsers.size(); ++parser) {
    for (const std::string& seed : chosen->parsers[parser].seeds()) {
      std::ofstream(fmt::format("{}/seed-{}", (*argv)[*argc - 1], count++))
          << static_cast<char>(parser) << seed;
    }
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  runInput({reinterpret_cast<const char*>(data), size});
  return 0;
}

#else

namespace {

std::string mutated(std::string bytes, std::mt19937& random) {
  using namespace std::string_view_literals;
  constexpr std::string_view kEdges[] = {"\0\0\0\0"sv,
                                         "\xff\xff\xff\xff",
                                         "\xff\xff\xff\x7f",
                                         "\0\0\0\x80"sv,
                                         "\0\0\xf8\x7f"sv,
                                         "9e99",
                                         "-",
                                         ",",
                                         ":",
                                         "^"};
  for (unsigned changes = 1 + random() % 3; changes > 0; --changes) {
    // Half of the changes fall near either end, where long messages have their fields.
    const size_t depth = random() % (1 + std::min<size_t>(bytes.size(), random() % 2 == 0 ? 48 : SIZE_MAX));
    const size_t at = random() % 2 == 0 ? depth : bytes.size() - depth;
    const std::string_view edge = kEdges[random() % std::size(kEdges)];
    switch (random() % 5) {
      case 0: bytes.replace(at, 1, 1, static_cast<char>(random())); break;
      case 1: bytes.replace(at / 4 * 4, edge.size(), edge); break;
      case 2: bytes.insert(at, edge); break;
      case 3: bytes.erase(at, 1 + random() % 40); break;
      default: bytes += bytes.substr(at);
    }
  }
  return bytes;
}

}  // namespace

int main(int argc, char** argv) {
  constexpr int kInputs = 200;  // for each parser
  start(argc, argv);
  if (argc > 2) {
    std::ifstream file(argv[2]);
    EXPECT(file);
    runInput(std::string(std::istreambuf_iterator<char>(file), {}));
    return 0;
  }
  std::mt19937 random(1);
  for (const Parser& parser : chosen->parsers) {
    std::fprintf(stderr, "%s\n", parser.name);
    const Seeds seeds = parser.seeds();
    for (const std::string& seed : seeds)
      parser.run(seed);  // or the changes would probe only the first check
    for (const std::string& input : parser.flawed()) EXPECT(!accepts(parser, input));
    for (int input = 0; input < kInputs; ++input)
      accepts(parser, mutated(seeds[input % seeds.size()], random));
  }
}

#endif
