// Convolution as matrix products (im2col): each output pixel's window becomes a row, a few hundred pixels at a time so
// that the rows stay in cache.
#include "core/ops/convolution.h"

#include <algorithm>
#include <vector>

#include "core/dispatch.h"
#include "core/ops/matmul.h"
#include "core/parallel.h"
#include "math/batch_norm.h"

namespace warpstep {
namespace {

// Two of the matrix product's blocks of rows.
constexpr int64_t kPixelsAtOnce = 264;
// The weight's gradient is summed in this many parts at most, however many threads there are.
constexpr int64_t kMostParts = 4;

template <class T>
class Convolver {
  using W = Wide<T>;

 public:
  explicit Convolver(const Convolution& op)
      : op_(op),
        inputs_(op.inChannels / op.groups),
        outputs_(op.outChannels / op.groups),
        depth_(inputs_ * op.rows.size * op.columns.size),
        perImage_(int64_t(op.rows.output) * op.columns.output),
        pixels_(op.batch * perImage_) {}

  void forward() const {
    parallelFor(pixels_, kPixelsAtOnce, [&](int64_t first, int64_t end) {
      W* sums = workspace<W, 1>((end - first) * outputs_);
      for (int64_t group = 0; group < op_.groups; ++group) {
        Matmul{end - first, outputs_, depth_, windows(first, end, group), weights(group, true), dense(sums), false}
            .runOnCpu();
        const T* bias = op_.bias ? op_.bias.as<T>() + group * outputs_ : nullptr;
        for (int64_t pixel = first; pixel < end; ++pixel) {
          T* to = op_.y.as<T>() + pixel * op_.outChannels + group * outputs_;
          const W* from = sums + (pixel - first) * outputs_;
          for (int64_t i = 0, count = outputs_, relu = op_.relu; i < count; ++i)
            to[i] = convert<T>(rectifyIf(bias ? from[i] + convert<W>(bias[i]) : from[i], relu));
        }
      }
    });
  }

  // Windows overlap, so a task takes whole images and adds each window's gradient to its pixels (col2im).
  void inputGradient() const {
    const int64_t imageSize = int64_t(op_.rows.input) * op_.columns.input * op_.inChannels;
    parallelFor(op_.batch, std::max<int64_t>(kPixelsAtOnce / perImage_, 1), [&](int64_t begin, int64_t stop) {
      const int64_t start = begin * imageSize, size = (stop - begin) * imageSize;
      W *sums = workspace<W, 1>(size), *rows = workspace<W, 2>(std::min(kPixelsAtOnce, pixels_) * depth_);
      std::fill_n(sums, size, W(0));
      for (int64_t first = begin * perImage_; first < stop * perImage_; first += kPixelsAtOnce) {
        const int64_t end = std::min(first + kPixelsAtOnce, stop * perImage_);
        for (int64_t group = 0; group < op_.groups; ++group) {
          Matmul{end - first,           depth_,      outputs_, upstream(first, group, false),
                 weights(group, false), dense(rows), false}
              .runOnCpu();
          forEachTap(first, end, group, [&, count = inputs_](int64_t inRows, int64_t inImage) {
            for (int64_t i = 0; inImage >= 0 && i < count; ++i) sums[inImage - start + i] += rows[inRows + i];
          });
        }
      }
      std::transform(sums, sums + size, op_.x.as<T>() + start, [](W sum) { return convert<T>(sum); });
    });
  }

  void weightGradient() const {
    const int64_t size = op_.outChannels * depth_;
    const int64_t perPart = roundUp(divideUp(pixels_, kMostParts), kPixelsAtOnce), parts = divideUp(pixels_, perPart);
    W* sums = workspace<W, 1>(parts * size);
    parallelFor(pixels_, perPart, [&](int64_t begin, int64_t stop) {
      for (int64_t first = begin; first < stop; first += kPixelsAtOnce) {
        const int64_t end = std::min(first + kPixelsAtOnce, stop);
        for (int64_t group = 0; group < op_.groups; ++group) {
          W* part = sums + begin / perPart * size + group * outputs_ * depth_;
          Matmul{outputs_,    depth_,       end - first, upstream(first, group, true), windows(first, end, group),
                 dense(part), first > begin}
              .runOnCpu();
        }
      }
    });
    for (int64_t part = 1; part < parts; ++part)
      std::transform(sums, sums + size, sums + part * size, sums, std::plus<W>());
    std::transform(sums, sums + size, op_.weight.as<T>(), [](W sum) { return convert<T>(sum); });
  }

 private:
  // Kept by each thread, since fresh pages cost more than the products of a small layer.
  template <class Element, int Number>
  static Element* workspace(int64_t size) {
    thread_local std::vector<Element> memory;
    if (int64_t(memory.size()) < size) memory.resize(size);
    return memory.data();
  }

  template <class Element>
  static Dense dense(Element* data) {
    return {data, dtypeOf<Element>()};
  }

  Matrix weights(int64_t group, bool transposed) const {
    return {op_.weight.from(group * outputs_ * depth_), transposed};
  }

  Matrix upstream(int64_t first, int64_t group, bool transposed) const {
    return {op_.y.from(first * op_.outChannels + group * outputs_), transposed, op_.outChannels};
  }

  // Calls visit(inRows, inImage) with where each tap's channels start; inImage is -1 in the padding.
  template <class Visit>
  void forEachTap(int64_t first, int64_t end, int64_t group, Visit visit) const {
    const auto [rows, columns] = std::pair(op_.rows, op_.columns);
    for (int64_t pixel = first, inRows = 0; pixel < end; ++pixel) {
      const int64_t image = pixel / perImage_;
      const auto row = int32_t(pixel % perImage_ / columns.output), column = int32_t(pixel % columns.output);
      for (int32_t i = 0; i < rows.size; ++i) {
        for (int32_t j = 0; j < columns.size; ++j, inRows += inputs_) {
          const int32_t y = rows.at(row, i), x = columns.at(column, j);
          const int64_t inImage = ((image * rows.input + y) * columns.input + x) * op_.inChannels + group * inputs_;
          visit(inRows, rows.isInside(y) && columns.isInside(x) ? inImage : -1);
        }
      }
    }
  }

  Matrix windows(int64_t first, int64_t end, int64_t group) const {
    T* rows = workspace<T, 0>((end - first) * depth_);
    forEachTap(first, end, group, [&, x = op_.x.as<T>(), count = inputs_](int64_t inRows, int64_t inImage) {
      if (inImage < 0)
        std::fill_n(rows + inRows, count, T{});
      else
        std::copy_n(x + inImage, count, rows + inRows);
    });
    return {dense(rows), false};
  }

  const Convolution& op_;
  // Channels of one group, and the length of a window's row.
  const int64_t inputs_, outputs_, depth_;
  const int64_t perImage_, pixels_;
};

}  // namespace

void Convolution::runOnCpu() const {
  dispatch(Floats{}, x.dtype, [&](auto tag) {
    const Convolver<WS_TYPE(tag)> convolver(*this);
    if (pass == ConvolutionPass::Forward) convolver.forward();
    if (pass == ConvolutionPass::InputGradient) convolver.inputGradient();
    if (pass == ConvolutionPass::WeightGradient) convolver.weightGradient();
  });
}

void Fold::runOnCpu() const {
  const int64_t lines = inverse ? image.shape[2] : height;
  parallelFor((inverse ? image.shape[0] : batch) * lines, grainFor(width * channels), [&](int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) {
      const int64_t n = line / lines, row = line % lines;
      for (int64_t i = 0; inverse && i < image.shape[3] * image.shape[1]; ++i)
        unfold(n, i % image.shape[1], row, i / image.shape[1]);
      for (int64_t i = 0, pixels = width * block * block; !inverse && i < pixels; ++i) {
        const int64_t from = imageOffset(n, row * block + i / block % block, i / (block * block) * block + i % block);
        uint16_t* to = folded.as<uint16_t>() + (line * pixels + i) * channels;
        for (int64_t c = 0; c < channels; ++c)
          to[c] = from >= 0 && c < image.shape[1] ? image.as<uint16_t>()[from + c * image.strides[1]] : 0;
      }
    }
  });
}

}  // namespace warpstep
