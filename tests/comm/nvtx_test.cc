// This program is its own profiler: NVTX finds the symbol below as it would one in a tool's library.
#define NVTX_NO_IMPL
#include <gtest/gtest.h>
#include <nvtx3/nvToolsExt.h>

#include "epccl.h"

namespace {

thread_local std::string* ranges = nullptr;

int push(const char* name) {
  if (ranges != nullptr) ranges->append(name).append("(");
  return 0;
}

int pop() {
  if (ranges != nullptr) ranges->append(")");
  return 0;
}

int attach(NvtxGetExportTableFunc_t exportTable) {
  NvtxFunctionTable table = nullptr;
  unsigned size = 0;
  static_cast<const NvtxExportTableCallbacks*>(exportTable(NVTX_ETID_CALLBACKS))
      ->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size);
  *table[NVTX_CBID_CORE_RangePushA] = reinterpret_cast<NvtxFunctionPointer>(push);
  *table[NVTX_CBID_CORE_RangePop] = reinterpret_cast<NvtxFunctionPointer>(pop);
  return 1;
}

TEST(Nvtx, EachCallIsARangeOfItsNameEvenIfItFails) {
  std::string seen;
  ranges = &seen;
  int version = 0;
  EXPECT_EQ(epcclGetVersion(&version), ncclSuccess);
  EXPECT_EQ(epcclDispatch(nullptr, nullptr, nullptr, nullptr), ncclInvalidArgument);
  ranges = nullptr;
  EXPECT_EQ(seen, "epcclGetVersion()epcclDispatch()");
}

}  // namespace

extern "C" {
NvtxInitializeInjectionNvtxFunc_t InitializeInjectionNvtx2_fnptr = attach;
}
