// Describes a convolution to cuDNN as a graph of operations.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "core/ops/convolution.h"
#include "cuda/libraries/cudnn.h"

namespace warpstep::cuda {

// A backend descriptor, which keeps alive the ones that it refers to.
class Descriptor {
 public:
  using Attribute = Cudnn::Attribute;
  using Type = Cudnn::Type;

  explicit Descriptor(Cudnn::Kind kind) {
    void* made = nullptr;
    cudnn().check(cudnn().createDescriptor(kind, &made));
    handle_.reset(made, cudnn().destroyDescriptor);
  }

  void* handle() const { return handle_.get(); }

  template <class T>
  Descriptor& set(Attribute attribute, Type type, const std::vector<T>& values) {
    cudnn().check(cudnn().setAttribute(handle(), attribute, type, int64_t(values.size()), values.data()));
    return *this;
  }
  template <class T>
  Descriptor& set(Attribute attribute, Type type, T value) {
    cudnn().check(cudnn().setAttribute(handle(), attribute, type, 1, &value));
    return *this;
  }
  Descriptor& set(Attribute attribute, const std::vector<Descriptor>& parts) {
    parts_.insert(parts_.end(), parts.begin(), parts.end());
    return set(attribute, Type::Descriptor, handlesOf(parts));
  }

  bool tryFinalize() { return cudnn().finalize(handle()) == 0; }
  Descriptor& finalize() { return cudnn().check(cudnn().finalize(handle())), *this; }

  template <class T>
  std::vector<T> get(Attribute attribute, Type type, int64_t most) const {
    return fill(attribute, type, std::vector<T>(most));
  }
  // cuDNN fills in descriptors that its caller has made.
  std::vector<Descriptor> get(Attribute attribute, Cudnn::Kind kind, int64_t most) const {
    std::vector<Descriptor> parts;
    for (int64_t i = 0; i < most; ++i) parts.emplace_back(kind).parts_.push_back(*this);
    parts.erase(parts.begin() + fill(attribute, Type::Descriptor, handlesOf(parts)).size(), parts.end());
    return parts;
  }
  int64_t countOf(Attribute attribute, Type type) const {
    int64_t count = 0;
    cudnn().check(cudnn().getAttribute(handle(), attribute, type, 0, &count, nullptr));
    return count;
  }

 private:
  static const Cudnn& cudnn() { return Cudnn::load(); }

  static std::vector<void*> handlesOf(const std::vector<Descriptor>& parts) {
    std::vector<void*> handles;
    for (const auto& part : parts) handles.push_back(part.handle());
    return handles;
  }

  template <class T>
  std::vector<T> fill(Attribute attribute, Type type, std::vector<T> values) const {
    int64_t count = 0;
    if (values.empty()) return values;
    cudnn().check(cudnn().getAttribute(handle(), attribute, type, int64_t(values.size()), &count, values.data()));
    values.resize(std::min<size_t>(count, values.size()));
    return values;
  }

  std::vector<Descriptor> parts_;
  std::shared_ptr<void> handle_;
};

// By which a launch names the graph's tensors.
enum TensorId : int64_t { kX = 1, kWeight, kY, kBias, kProduct, kBiased };

class GraphBuilder {
  using Attribute = Cudnn::Attribute;
  using Kind = Cudnn::Kind;
  using Type = Cudnn::Type;
  using Extents = std::vector<int64_t>;

 public:
  explicit GraphBuilder(const Convolution& op)
      : op_(op),
        precision_(typeOf(wideOf(op.x.dtype))),
        y_{op.batch, op.outChannels, op.rows.output, op.columns.output} {}

  // Not yet finalized, which is where cuDNN refuses a pattern that it does not know.
  Descriptor build(void* handle) const {
    const Descriptor product = op_.bias || op_.relu ? intermediate(kProduct) : stored(kY, y_);
    std::vector<Descriptor> operations{convolution(product)};
    Descriptor biased = product;
    if (op_.bias) {
      biased = op_.relu ? intermediate(kBiased) : stored(kY, y_);
      operations.push_back(pointwise(Cudnn::PointwiseMode::Add, product, biased)
                               .set(Attribute::PointwiseB, {stored(kBias, {1, op_.outChannels, 1, 1})})
                               .finalize());
    }
    if (op_.relu) operations.push_back(pointwise(Cudnn::PointwiseMode::Relu, biased, stored(kY, y_)).finalize());
    return Descriptor(Kind::Graph)
        .set(Attribute::GraphOperations, operations)
        .set(Attribute::GraphHandle, Type::Handle, handle);
  }

 private:
  static Cudnn::DataType typeOf(DType dtype) {
    if (dtype == DType::Float64) return Cudnn::DataType::Double;
    if (dtype == DType::Float32) return Cudnn::DataType::Float;
    return dtype == DType::Float16 ? Cudnn::DataType::Half : Cudnn::DataType::BFloat16;
  }

  Descriptor tensor(TensorId id, const Extents& shape, Cudnn::DataType type, bool isVirtual) const {
    const int64_t channels = shape[1], width = shape[3], plane = shape[2] * width;
    const Extents strides = op_.channelsLast ? Extents{channels * plane, 1, width * channels, channels}
                                             : Extents{channels * plane, plane, width, 1};
    return Descriptor(Kind::Tensor)
        .set(Attribute::TensorDataType, Type::DataType, type)
        .set(Attribute::TensorDimensions, Type::Int64, shape)
        .set(Attribute::TensorStrides, Type::Int64, strides)
        .set(Attribute::TensorId, Type::Int64, int64_t(id))
        .set(Attribute::TensorAlignment, Type::Int64, int64_t(16))
        .set(Attribute::TensorIsVirtual, Type::Boolean, isVirtual)
        .finalize();
  }
  Descriptor stored(TensorId id, const Extents& shape) const { return tensor(id, shape, typeOf(op_.x.dtype), false); }
  Descriptor intermediate(TensorId id) const { return tensor(id, y_, precision_, true); }

  Descriptor convolution(const Descriptor& y) const {
    struct Names {
      Kind kind;
      Attribute alpha, beta, window, x, weight, y;
    };
    using A = Attribute;
    const Names names =
        op_.pass == ConvolutionPass::Forward ? Names{Kind::ForwardOperation,
                                                     A::ForwardAlpha,
                                                     A::ForwardBeta,
                                                     A::ForwardConvolution,
                                                     A::ForwardX,
                                                     A::ForwardW,
                                                     A::ForwardY}
        : op_.pass == ConvolutionPass::InputGradient
            ? Names{Kind::DataGradientOperation, A::DataGradientAlpha, A::DataGradientBeta, A::DataGradientConvolution,
                    A::DataGradientDx,           A::DataGradientW,     A::DataGradientDy}
            : Names{Kind::FilterGradientOperation,
                    A::FilterGradientAlpha,
                    A::FilterGradientBeta,
                    A::FilterGradientConvolution,
                    A::FilterGradientX,
                    A::FilterGradientDw,
                    A::FilterGradientDy};
    const SlidingWindow &rows = op_.rows, &columns = op_.columns;
    const Descriptor window = Descriptor(Kind::Convolution)
                                  .set(A::ConvolutionPrecision, Type::DataType, precision_)
                                  .set(A::ConvolutionMode, Type::ConvolutionMode, Cudnn::kCrossCorrelation)
                                  .set(A::SpatialDims, Type::Int64, int64_t(2))
                                  .set(A::PrePaddings, Type::Int64, Extents{rows.padding, columns.padding})
                                  .set(A::PostPaddings, Type::Int64, Extents{rows.padding, columns.padding})
                                  .set(A::Dilations, Type::Int64, Extents{rows.dilation, columns.dilation})
                                  .set(A::FilterStrides, Type::Int64, Extents{rows.stride, columns.stride})
                                  .finalize();
    Descriptor operation(names.kind);
    operation.set(names.x, {stored(kX, {op_.batch, op_.inChannels, rows.input, columns.input})})
        .set(names.weight, {stored(kWeight, {op_.outChannels, op_.inChannels / op_.groups, rows.size, columns.size})})
        .set(names.y, {y})
        .set(names.window, {window});
    if (op_.x.dtype == DType::Float64)
      operation.set(names.alpha, Type::Double, 1.0).set(names.beta, Type::Double, 0.0);
    else
      operation.set(names.alpha, Type::Float, 1.f).set(names.beta, Type::Float, 0.f);
    return operation.finalize();
  }

  Descriptor pointwise(Cudnn::PointwiseMode mode, const Descriptor& in, const Descriptor& out) const {
    Descriptor formula(Kind::Pointwise);
    formula.set(Attribute::PointwiseMode, Type::PointwiseMode, mode)
        .set(Attribute::PointwisePrecision, Type::DataType, precision_);
    if (mode == Cudnn::PointwiseMode::Relu)
      formula.set(Attribute::PointwiseNanPropagation, Type::NanPropagation, Cudnn::kPropagateNan);
    return Descriptor(Kind::PointwiseOperation)
        .set(Attribute::PointwiseDescriptor, {formula.finalize()})
        .set(Attribute::PointwiseX, {in})
        .set(Attribute::PointwiseY, {out});
  }

  const Convolution& op_;
  const Cudnn::DataType precision_;
  const Extents y_;
};

}  // namespace warpstep::cuda
