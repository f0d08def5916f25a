// quantize_rows TYPE QUANTIZE SCALE_FORMAT GLOBAL_SCALE HIDDEN, with the header's numbers for the enums:
// turns each row of the standard input into the reference's codes and then its scales.
#include <iostream>
#include <string>
#include <vector>

#include "reference/quantizing.h"

int main(int argc, char** argv) {
  if (argc != 6) return 2;
  const auto type = static_cast<ncclDataType_t>(std::stoi(argv[1]));
  const epccl::reference::Quantizing how{static_cast<epcclQuantize_t>(std::stoi(argv[2])),
                                         static_cast<epcclScaleFormat_t>(std::stoi(argv[3])),
                                         std::stof(argv[4])};
  const int64_t hidden = std::stoll(argv[5]);
  std::vector<char> row(2 * hidden);
  std::vector<uint8_t> out(how.codeBytes(hidden) + how.scaleCount(hidden) * how.scaleBytes());
  while (std::cin.read(row.data(), std::ssize(row))) {
    quantizeRow(row.data(), type, hidden, how, out.data(), &out[how.codeBytes(hidden)]);
    std::cout.write(reinterpret_cast<const char*>(out.data()), std::ssize(out));
  }
}
