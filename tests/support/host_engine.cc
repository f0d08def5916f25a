#include <cstring>
#include <new>

#include "support/engine.h"

namespace epccl::test {
namespace {

constexpr std::align_val_t kHostAlignment{256};

std::byte* take(size_t bytes) { return static_cast<std::byte*>(::operator new(bytes, kHostAlignment)); }
void giveBack(std::byte* memory) { ::operator delete(memory, kHostAlignment); }

class CpuEngine final : public Engine {
 public:
  void select() override {}
  Mirrored acquire(size_t bytes) override { return {take(bytes), take(bytes), take(bytes)}; }
  void release(const Mirrored& mirrored) override {
    for (std::byte* memory : {mirrored.memory, mirrored.image, mirrored.found}) giveBack(memory);
  }
  std::shared_ptr<std::byte> allocate(size_t bytes) override { return {take(bytes), giveBack}; }
  void copy(void* to, const void* from, size_t bytes) override {
    if (bytes != 0) std::memcpy(to, from, bytes);
  }
  cudaStream_t stream(int /*index*/) override { return nullptr; }
  void synchronize() override {}
};

}  // namespace

std::unique_ptr<Engine> makeCpuEngine() { return std::make_unique<CpuEngine>(); }

}  // namespace epccl::test
