// Threads of a block that share a row, and how they sum over it.
#pragma once

#include "cuda/kernel/reduce.cuh"

namespace warpstep::cuda {

// A block of `Threads` is Threads / 2^sizeShift teams.
template <int Threads>
struct Team {
  // Members are `step` threads apart.
  int size, step, member;
  // The team's number in its block.
  int index;

  // Along planes, neighbouring threads belong to neighbouring teams. Along rows, they are members of one.
  WS_DEVICE Team(int sizeShift, bool alongPlanes) : size(1 << sizeShift), step(alongPlanes ? Threads >> sizeShift : 1) {
    member = alongPlanes ? (threadIdx.x << sizeShift) / Threads : threadIdx.x & (size - 1);
    index = alongPlanes ? threadIdx.x & (step - 1) : threadIdx.x >> sizeShift;
  }

  // In a fixed order: by shuffles within a warp, and then through shared memory. The whole block must call it.
  template <class Value>
  WS_DEVICE Value sum(Value value) const {
    const int end = step * size;
    int distance = step;
    for (; distance < end && distance < kWarp; distance *= 2) value = value + shuffleXor(value, distance);
    if (distance == end) return value;

    struct alignas(Value) Slot {
      uint32_t words[sizeof(Value) / 4];
    };
    __shared__ Slot slots[Threads];
    slots[threadIdx.x] = bitCast<Slot>(value);
    __syncthreads();
    const Slot* first = slots + (threadIdx.x & ~(end - distance));
    value = bitCast<Value>(*first);
    for (int at = distance; at < end; at += distance) value = value + bitCast<Value>(first[at]);
    __syncthreads();  // or the next call could overwrite a slot that is still to be read
    return value;
  }
};

// The shift of the smallest power of two, up to `most`, that leaves no member more than `perMember` units.
inline int shiftToSplit(int64_t units, int perMember, int most = kWarp) {
  return __builtin_ctz(powerOfTwoAtLeast(divideUp(units, perMember), 1, most));
}

}  // namespace warpstep::cuda
