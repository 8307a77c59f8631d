// An array of rows, and the body that a kernel runs on each. A Body has:
//   Element, kInputs      the type and number of the arrays that it reads
//   kWrites               whether it writes an array of rows
//   kLargestGroup         the most threads of one block for one row
//   padding()             what stands in for elements outside the row
//   operator()(row, task, out)   called by every thread, also those left without a row
// One that reads something for each row may have prefetch(index), and kRowsPerSector to say how often that is worth it.
#pragma once

#include "cuda/rows/element_row.cuh"
#include "cuda/rows/packed_row.cuh"

namespace warpstep::cuda {

struct RowTask {
  int64_t index;
  // Where this piece starts in its whole row.
  int64_t firstColumn;
  // Threads that are left without a row still take part in their group's reductions.
  bool exists;
  // A body that writes gets a row in pieces only as the blocks of a cluster, and this is how many those are.
  int blocks = 1;
};

// Rows along the middle dim of [outer, length, inner]. The arrays are dense, but for the inputs' outer strides.
template <class T, int Inputs>
struct Rows {
  static constexpr int V = kPackLength<T>;

  const T* inputs[Inputs];
  int64_t outerStrides[Inputs];
  T* out;
  int64_t outer, length, inner;
  // If not 0, and inner is 1, each row is cut into tasks of this many elements.
  int64_t pieceLength = 0;

  int64_t tasksPerSlab() const { return pieceLength ? divideUp(length, pieceLength) : inner; }

  // Whether every slab starts equally far into a pack in all the arrays.
  bool areInPhase() const {
    const T* const last = out ? out : inputs[Inputs - 1];
    const int64_t lastStride = out ? length * inner : outerStrides[Inputs - 1];
    for (int i = 0; i < Inputs; ++i) {
      if (phaseOf(inputs[i]) != phaseOf(last) || (outer > 1 && (outerStrides[i] - lastStride) % V != 0)) return false;
    }
    return true;
  }

  // Whether every slab is whole, aligned packs in all the arrays.
  bool areWhole() const {
    return areInPhase() && isAligned(inputs[0]) && length * inner % V == 0 && (outer == 1 || outerStrides[0] % V == 0);
  }

  // Whether each array is a single run of packs.
  bool areOneRun() const {
    const auto isDense = [&](int64_t stride) { return outer == 1 || stride == length * inner; };
    return areInPhase() && isAligned(inputs[0]) && std::all_of(outerStrides, outerStrides + Inputs, isDense);
  }

  // The most whole packs in one task.
  int64_t packsPerTask() const { return (pieceLength ? pieceLength : length) / V; }

  // Enough threads to take a task's strays, and two for packs, which then fill a 32-byte sector.
  template <bool Writes>
  int leastThreads() const {
    return !areWhole() ? V / kStrayRounds<T, Writes> : length > V ? 2 : 1;
  }

 private:
  static int phaseOf(const T* array) { return reinterpret_cast<uintptr_t>(array) % kPackBytes; }
};

template <class Body, class = void>
constexpr bool kPrefetches = false;
template <class Body>
constexpr bool kPrefetches<Body, std::void_t<decltype(Body::kRowsPerSector)>> = true;

template <class Body>
using RowsOf = Rows<typename Body::Element, Body::kInputs>;

}  // namespace warpstep::cuda
