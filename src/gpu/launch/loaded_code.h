#pragma once

namespace epccl::gpu {

// Whether the code that the current GPU has loaded uses TMA. A newer GPU may be running code for SM80, in
// which those instructions are missing. The first call on a GPU loads a kernel.
bool loadedCodeHasTma();

}  // namespace epccl::gpu
