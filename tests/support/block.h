// A call's buffers, each between guard bytes, in one piece of engine memory.
//
// The host keeps an image of the block. A test writes the inputs there and uploads it; after the call it
// writes the expected outputs there too, and verify() compares every byte. So whatever the test did not
// expect to change, be it an input, a guard or an unused row, must not have changed.
#pragma once

#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <span>
#include <string>

#include "support/engine.h"

namespace epccl::test {

// A matrix in a Block. One without elements has the address NULL and ignores set().
class Buffer {
 public:
  template <class T = void>
  T* address() const {
    return bytes() == 0 ? nullptr : static_cast<T*>(static_cast<void*>(block_->memory + offset_));
  }
  size_t bytes() const { return rows_ * rowBytes(); }
  size_t rowBytes() const { return columns_ * elementBytes_; }
  int64_t rows() const { return rows_; }

  std::byte* image(int64_t row = 0) const { return block_->image + offset_ + row * rowBytes(); }
  const std::byte* found(int64_t row = 0) const { return block_->found + offset_ + row * rowBytes(); }

  void fill(int byte) { std::memset(image(), byte, bytes()); }
  void set(int64_t index, const void* element);
  void setInteger(int64_t index, int64_t value) { set(index, &value); }  // of any width
  void setFloat(int64_t index, float value) { set(index, &value); }
  template <class T>
  T foundAt(int64_t index) const {
    T value;
    std::memcpy(&value, found() + index * sizeof(T), sizeof(T));
    return value;
  }

  bool computed = false;                        // then any NaN stands for any other
  std::function<std::string(int64_t)> explain;  // says where a row comes from

 private:
  friend class Block;
  std::string complaint() const;

  const Mirrored* block_ = nullptr;
  const char* name_ = "";
  ncclDataType_t type_ = ncclUint8;
  size_t elementBytes_ = 1;
  int64_t rows_ = 0;
  int64_t columns_ = 0;
  size_t offset_ = 0;
};

class Block {
 public:
  static constexpr int kPoison = 0xeb;  // a large number, and an id out of range
  static constexpr int kNan = 0xff;

  // Buffers start `misalignment` elements past a multiple of 256 bytes.
  // They lie in `place` if they fit there.
  explicit Block(Engine& engine, int misalignment = 0, std::span<std::byte> place = {})
      : engine_(engine), misalignment_(misalignment), place_(place) {}
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block();

  Buffer& add(const char* name, ncclDataType_t type, int64_t rows, int64_t columns = 1);

  // After the last add(): poisons the image. Buffers have addresses from the first reset on.
  void reset();
  void upload();
  void uploadInOrder(cudaStream_t stream);  // GPU only
  void download();
  void verify(const char* call) const;
  void checkGuards();   // and nothing else
  void poisonMemory();  // but not the image

 private:
  void fenceGuards(bool fenced) const;

  Engine& engine_;
  int misalignment_;
  std::span<std::byte> place_;
  std::deque<Buffer> buffers_;
  size_t bytes_ = 0;
  Mirrored acquired_;
  Mirrored mirrored_;
};

}  // namespace epccl::test
