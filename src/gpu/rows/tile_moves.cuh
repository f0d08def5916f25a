// One warp copies a tile to several others, or adds several to it. Each of the `lanes` names one of those.
// The tile is read and written once, however many they are.
#pragma once

#include "gpu/device/floats.cuh"

namespace epccl::gpu {

// A warp's registers hold this much of a tile, so that an SM has enough loads in flight without shared
// memory.
template <int kVectors>
struct Chunk {
  static constexpr uint32_t kRoundBytes = kLanes * kVectorBytes;
  static constexpr uint32_t kBytes = kVectors * kRoundBytes;

  __device__ __forceinline__ void load(const std::byte* from) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i)
      of[i] = loadVector(from + laneId() * kVectorBytes + i * kRoundBytes, rowPolicy());
  }
  __device__ __forceinline__ void store(std::byte* to, uint64_t policy) const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i)
      storeVector(to + laneId() * kVectorBytes + i * kRoundBytes, of[i], policy);
  }

  uint4 of[kVectors];
};

// How much of a tile goes in whole chunks. The rest goes a vector a lane at a time, at any address.
template <class AnyChunk>
__device__ __forceinline__ uint32_t chunkedBytes(const std::byte* tile, const std::byte* other,
                                                 uint32_t lanes, uint32_t bytes) {
  const bool isOdd =
      !isVectorAligned(tile, 0) || ((lanes >> laneId() & 1) != 0 && !isVectorAligned(other, 0));
  return ballot(isOdd) == 0 ? bytes / AnyChunk::kBytes * AnyChunk::kBytes : 0;
}

template <class AnyChunk>
__device__ __forceinline__ uint32_t copyChunks(const std::byte* tile, std::byte* other, uint32_t lanes,
                                               uint32_t done, uint32_t bytes, uint64_t policy) {
  const uint32_t end = done + chunkedBytes<AnyChunk>(tile, other, lanes, bytes - done);
#pragma unroll 1
  for (; done < end; done += AnyChunk::kBytes) {
    AnyChunk chunk;
    chunk.load(tile + done);
#pragma unroll 1
    for (uint32_t left = lanes; left != 0; left &= left - 1)
      chunk.store(fromLane(other, firstLane(left)) + done, policy);
  }
  return end;
}

inline __device__ __noinline__ void copyTileTo(const std::byte* tile, std::byte* other, uint32_t lanes,
                                               uint32_t bytes, uint64_t policy) {
  uint32_t done = copyChunks<Chunk<16>>(tile, other, lanes, 0, bytes, policy);
  done = copyChunks<Chunk<2>>(tile, other, lanes, done, bytes, policy);
#pragma unroll 1
  for (; done < bytes; done += kLanes * kVectorBytes) {
    const uint32_t offset = done + laneId() * kVectorBytes;
    const uint4 vector = offset < bytes ? loadOdd(tile + offset, bytes - offset) : uint4{};
#pragma unroll 1
    for (uint32_t left = lanes; left != 0; left &= left - 1) {
      std::byte* to = fromLane(other, firstLane(left));
      if (offset < bytes) storeOdd(to + offset, bytes - offset, vector);
    }
  }
}

template <class Row>
__device__ __forceinline__ uint4 addVectors(uint4 first, uint4 second) {
  Row sum = Row::unpack(first);
  const Row term = Row::unpack(second);
#pragma unroll
  for (int i = 0; i < Row::kCount; ++i) sum.values[i] = __fadd_rn(sum.values[i], term.values[i]);
  return sum.pack();
}

// In lane order, rounding after each.
template <class Row>
__device__ __noinline__ void addToTile(std::byte* tile, const std::byte* other, uint32_t lanes,
                                       uint32_t bytes) {
  constexpr int kVectors = 8;
  const uint32_t chunked = chunkedBytes<Chunk<kVectors>>(tile, other, lanes, bytes);
#pragma unroll 1
  for (uint32_t done = 0; done < chunked; done += Chunk<kVectors>::kBytes) {
    Chunk<kVectors> sum;
    sum.load(tile + done);
#pragma unroll 1
    for (uint32_t left = lanes; left != 0; left &= left - 1) {
      Chunk<kVectors> term;
      term.load(fromLane(other, firstLane(left)) + done);
#pragma unroll
      for (int i = 0; i < kVectors; ++i) sum.of[i] = addVectors<Row>(sum.of[i], term.of[i]);
    }
    sum.store(tile + done, rowPolicy());
  }
#pragma unroll 1
  for (uint32_t done = chunked; done < bytes; done += kLanes * kVectorBytes) {
    const uint32_t offset = done + laneId() * kVectorBytes;
    uint4 sum = offset < bytes ? loadOdd(tile + offset, bytes - offset) : uint4{};
#pragma unroll 1
    for (uint32_t left = lanes; left != 0; left &= left - 1) {
      const std::byte* from = fromLane(other, firstLane(left));
      if (offset < bytes) sum = addVectors<Row>(sum, loadOdd(from + offset, bytes - offset));
    }
    if (offset < bytes) storeOdd(tile + offset, bytes - offset, sum);
  }
}

}  // namespace epccl::gpu
