#include "core/ops/batch_norm.h"

#include "binding/call.h"

namespace warpstep::binding {
namespace {

// Every function starts with a stream and a ChannelShape.
struct Arguments {
  Call& call;
  ChannelShape shape;

  explicit Arguments(Call& call) : call(call) {
    call.stream();
    shape = {call.count(), call.count(INT32_MAX), call.count()};
    require(shape.channels > 0, "expected at least one channel");
    times(times(shape.outer, shape.inner), shape.channels);
    if (shape.perChannel() == 0) shape = {0, shape.channels, 1};
  }

  Dense data(uint32_t dtypes = Floats::kMask) { return call.dense(shape.size(), dtypes); }
  Dense dataLike(Dense first) { return data(only(first.dtype) | only(wideOf(first.dtype))); }
  ChannelTable table(int64_t rows = 1, uint32_t dtypes = WideFloats::kMask) {
    return {call.dense(times(rows, shape.channels), dtypes), shape.channels};
  }
  ChannelTable optionalTable() { return call.skipAbsent() ? ChannelTable{} : table(); }
  ChannelTable tableFor(Dense data, int rows) { return table(rows, only(wideOf(data.dtype))); }
  Dense batches() { return call.optionalDense(1, only(DType::Int64)); }
  Dense optionalData(Dense like) { return call.optionalDense(shape.size(), only(like.dtype)); }
  Dense optionalMask(Dense of) {
    return call.optionalDense(divideUp(shape.size() * sizeOf(of.dtype), kBytesPerMaskByte), only(DType::UInt8));
  }
  GradientMerge merge(Dense dy, Dense x) {
    const GradientMerge merge{optionalData(dy), optionalData(dy), optionalMask(dy)};
    require(!merge || x.dtype == dy.dtype, "unsupported dtype");
    return merge;
  }
  BatchNormOutput withResidual(BatchNormOutput op) {
    op.residual = optionalData(op.x);
    op.mask = optionalMask(op.x);
    require(op.residual || !op.mask, "a mask goes with a residual");
    require(!op.residual || reinterpret_cast<uintptr_t>(op.out.data) % 16 == 0, "a residual needs an aligned output");
    return op;
  }
  Normalizer normalizer() {
    return {optionalTable(), optionalTable(), optionalTable(), optionalTable(),
            batches(),       call.number(),   call.number(),   table(kStatisticsRows)};
  }
};

}  // namespace

WS_EXPORT(batchNormForwardAlone) {
  Arguments in(call);
  const Dense x = in.data(), out = in.data(only(x.dtype));
  const bool relu = call.flag();
  const Normalizer layer = in.normalizer();
  require(layer.statistics.dtype == wideOf(x.dtype), "unsupported dtype");
  call.submit(
      BatchNormForwardAlone{{layer}, in.withResidual({in.shape, x, layer.statistics, relu, out, layer.batches})});
}

WS_EXPORT(batchNormBackwardAlone) {
  Arguments in(call);
  const Dense dy = in.data();
  const BatchNormInputGradient gradient{in.shape,
                                        dy,
                                        in.data(only(dy.dtype)),
                                        call.flag(),
                                        in.tableFor(dy, kStatisticsRows),
                                        in.tableFor(dy, kCorrectionRows),
                                        in.data(only(dy.dtype))};
  const StoreGradients step{gradient.statistics, in.optionalTable(), in.optionalTable(), gradient.corrections,
                            call.flag()};
  call.submit(BatchNormBackwardAlone{step, gradient, in.merge(dy, gradient.x)});
}

WS_EXPORT(batchNormMoments) {
  Arguments in(call);
  call.submit(BatchNormMoments{in.shape, in.data(), StoreMoments{in.table(kMomentRows)}});
}

WS_EXPORT(batchNormAverage) {
  Arguments in(call);
  call.submit(BatchNormMoments{in.shape, in.data(), StoreAverage{in.optionalTable(), in.table()}});
}

WS_EXPORT(batchNormTrainTogether) {
  Arguments in(call);
  const int ranks = int(call.count(1 << 20));
  const ChannelTable gathered = in.table(ranks * kMomentRows);
  const int32_t* abandoned = call.dense(1, only(DType::Int32)).as<int32_t>();
  call.submit(BatchNormChannels{in.shape.channels, TrainTogether{in.normalizer(), ranks, gathered, abandoned}});
}

WS_EXPORT(batchNormEvaluate) {
  Arguments in(call);
  const Normalizer layer = in.normalizer();
  require(layer.runningMean && layer.runningVariance, "expected running statistics");
  call.submit(BatchNormChannels{in.shape.channels, Evaluate{layer}});
}

WS_EXPORT(batchNormTrainOnGiven) {
  Arguments in(call);
  const double count = call.number() * double(in.shape.perChannel());
  const ChannelTable mean = in.table(), variance = in.table(), deviation = in.table();
  call.submit(BatchNormChannels{in.shape.channels, TrainOnGiven{in.normalizer(), count, mean, variance, deviation}});
}

WS_EXPORT(batchNormCorrectByGiven) {
  Arguments in(call);
  const CorrectByGiven step{double(in.shape.perChannel()), in.optionalTable(),       in.table(), in.table(), in.table(),
                            in.table(kStatisticsRows),     in.table(kCorrectionRows)};
  call.submit(BatchNormChannels{in.shape.channels, step});
}

WS_EXPORT(batchNormOutput) {
  Arguments in(call);
  const Dense x = in.data();
  BatchNormOutput op = in.withResidual(
      {in.shape, x, in.tableFor(x, kStatisticsRows), call.flag(), in.data(only(x.dtype)), in.batches()});
  op.norm = call.optionalDense(in.shape.size(), only(wideOf(x.dtype)));
  require(!op.norm || !op.residual, "norm does not go with a residual");
  call.submit(op);
}

WS_EXPORT(batchNormGradientSums) {
  Arguments in(call);
  const Dense dy = in.data();
  BatchNormGradientSums op{in.shape, dy, in.dataLike(dy), call.flag(), {}};
  op.step.weightGrad = in.optionalTable();
  op.step.biasGrad = in.optionalTable();
  op.step.accumulate = call.flag();
  if (!call.skipAbsent()) {
    op.step.statistics = in.tableFor(dy, kStatisticsRows);
    op.step.corrections = in.table(kCorrectionRows);
    op.merge = in.merge(dy, op.x);
  }
  call.submit(op);
}

WS_EXPORT(batchNormInputGradient) {
  Arguments in(call);
  const Dense dy = in.data();
  const BatchNormInputGradient op{in.shape,
                                  dy,
                                  in.dataLike(dy),
                                  call.flag(),
                                  in.tableFor(dy, kStatisticsRows),
                                  in.tableFor(dy, kCorrectionRows),
                                  in.data(only(dy.dtype))};
  if (in.shape.size() > 0) call.submit(op);
}

}  // namespace warpstep::binding
