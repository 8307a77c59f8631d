// Works a block at a time: each input is widened into a buffer, the formula runs over the buffers, and the result is
// narrowed. Every loop has one type and vectorises, with no instantiation for each mix of dtypes. Consecutive elements
// of the working type skip their buffer.
#include "core/ops/elementwise.h"

namespace warpstep {
namespace {

constexpr int64_t kBlockLength = 512;

// One view in the output's order. Its dims merge wherever its own strides allow, whatever the other views' are.
class Walk {
 public:
  Walk() = default;
  Walk(const Dense& array, const Elementwise::Loops& loops, int view) : array_(array) {
    for (int dim = 0; dim < loops.rank; ++dim) {
      const int64_t stride = loops.strides[view][dim];
      if (rank_ == 0 || stride != strides_[rank_ - 1] * shape_[rank_ - 1])
        shape_[rank_] = 1, strides_[rank_++] = stride;
      shape_[rank_ - 1] *= loops.shape[dim];
    }
  }

  // The elements themselves, if they are consecutive and of type W.
  template <class W>
  W* direct(int64_t first, int64_t count) const {
    if (array_.dtype != dtypeOf<W>() || strides_[0] != 1 || first % shape_[0] + count > shape_[0]) return nullptr;
    return array_.as<W>() + offsetOf(first);
  }

  template <class W>
  void read(int64_t first, int64_t count, W* buffer) const {
    forEachRun<W>(first, count, [buffer](const auto* from, int64_t stride, int64_t done, int64_t length) {
      W* to = buffer + done;
      if (stride == 0)
        std::fill_n(to, length, convert<W>(*from));
      else if (stride == 1)
        for (int64_t i = 0; i < length; ++i) to[i] = convert<W>(from[i]);
      else
        for (int64_t i = 0; i < length; ++i) to[i] = convert<W>(from[i * stride]);
    });
  }

  template <class W>
  void write(int64_t first, int64_t count, const W* buffer) const {
    forEachRun<W>(first, count, [buffer](auto* to, int64_t stride, int64_t done, int64_t length) {
      using T = std::remove_pointer_t<decltype(to)>;
      const W* from = buffer + done;
      if (stride == 1)
        for (int64_t i = 0; i < length; ++i) to[i] = convert<T>(from[i]);
      else
        for (int64_t i = 0; i < length; ++i) to[i * stride] = convert<T>(from[i]);
    });
  }

 private:
  int64_t offsetOf(int64_t index) const {
    int64_t offset = 0;
    for (int dim = 0; dim < rank_ - 1; index /= shape_[dim++]) offset += index % shape_[dim] * strides_[dim];
    return offset + index * strides_[rank_ - 1];
  }

  template <class W, class Run>
  void forEachRun(int64_t first, int64_t count, const Run& run) const {
    dispatch(ElementsFor<W>{}, array_.dtype, [&](auto tag) {
      for (int64_t done = 0, into = first % shape_[0]; done < count; into = 0) {
        const int64_t length = std::min(count - done, shape_[0] - into);
        run(array_.as<WS_TYPE(tag)>() + offsetOf(first + done), strides_[0], done, length);
        done += length;
      }
    });
  }

  Dense array_;
  int rank_ = 0;
  int64_t shape_[kMaxRank] = {}, strides_[kMaxRank] = {};
};

template <class Tag, class W, int Arity>
void evaluateBlock(W* out, std::array<const W*, Arity> inputs, int64_t count) {
  // An input that aliases `out` does so element for element.
#pragma GCC ivdep
  for (int64_t i = 0; i < count; ++i) {
    W arguments[Arity];
    for (int input = 0; input < Arity; ++input) arguments[input] = inputs[input][i];
    out[i] = evaluateOn(Tag{}, arguments);
  }
}

template <class W, int Arity>
void run(const Elementwise& op) {
  void (*evaluateAll)(W*, std::array<const W*, Arity>, int64_t) = nullptr;
  dispatchFormula<W, Arity>(op.formula, [&](auto tag) { evaluateAll = evaluateBlock<decltype(tag), W, Arity>; });
  const auto loops = op.loops();
  const Walk out(op.out, loops, 0);
  Walk walks[Arity];
  for (int i = 0; i < Arity; ++i) walks[i] = Walk(op.views[i], loops, 1 + i);

  parallelFor(loops.size, kElementGrain, [&](int64_t begin, int64_t end) {
    W buffers[Arity][kBlockLength], results[kBlockLength];
    for (int i = 0; i < Arity; ++i) {
      if (!op.views[i]) std::fill_n(buffers[i], std::min(kBlockLength, end - begin), op.scalars[i].get<W>());
    }
    for (int64_t first = begin; first < end; first += kBlockLength) {
      const int64_t count = std::min(kBlockLength, end - first);
      std::array<const W*, Arity> inputs;
      for (int i = 0; i < Arity; ++i) {
        inputs[i] = buffers[i];
        if (!op.views[i]) continue;
        if (const W* direct = walks[i].template direct<W>(first, count))
          inputs[i] = direct;
        else
          walks[i].read(first, count, buffers[i]);
      }
      W* direct = out.direct<W>(first, count);
      evaluateAll(direct ? direct : results, inputs, count);
      if (!direct) out.write(first, count, results);
    }
  });
}

}  // namespace

void Elementwise::runOnCpu() const {
  dispatchSignature([&](auto zero, auto arity) { run<decltype(zero), arity()>(*this); });
}

}  // namespace warpstep
