// mmcv's five stages, for callers who run their own collectives between them.
import { native } from '../../runtime/addon.js';
import { COUNT, expectNumber, expectOptions, FRACTION, NON_NEGATIVE } from '../../runtime/arguments.js';
import { type OpResults, results } from '../../runtime/results.js';
import { strict } from '../../runtime/strict.js';
import { type DType, WIDE_FLOATS } from '../../tensor/dtype.js';
import type { Tensor } from '../../tensor/tensor.js';
import { optionalSlot, slot, type View } from '../../tensor/view.js';
import { ChannelLayout, CORRECTION_ROWS, STATISTICS_ROWS } from './channels.js';
import { launch } from '../gateway.js';
import { type Launch, resultOf } from '../launch.js';
import { Operands } from '../operands.js';

/** Checks a stage's tensors against the layout of its first. */
class Stage extends Operands {
  readonly layout: ChannelLayout;

  constructor(op: string, name: string, first: Tensor) {
    super(op);
    this.layout = ChannelLayout.of(this, name, first);
  }

  perChannel(name: string, value: unknown): View {
    return this.tensor(name, value, WIDE_FLOATS, [this.layout.channels]);
  }

  optionalPerChannel(name: string, value: unknown): View | undefined {
    return value === undefined ? undefined : this.perChannel(name, value);
  }

  perChannelOut(name: string, value: unknown): View | undefined {
    return this.optionalWritten(name, value, WIDE_FLOATS, [this.layout.channels]);
  }

  norm(value: unknown): View {
    return this.tensor('norm', value, [...new Set([this.layout.wide, this.layout.view.dtype])], this.layout.view.shape);
  }

  channelResult(call: Launch, given: View | undefined): View {
    return call.output(given) ?? call.allocate([this.layout.channels], this.layout.wide);
  }

  fullResult(call: Launch, given: View | undefined, dtype: DType): View {
    const { strides, view } = this.layout;
    return call.output(given, { strides }) ?? call.allocate(view.shape, dtype, strides);
  }
}

function average(stage: Stage, centre: View | undefined, options: { out?: Tensor } | undefined): Tensor {
  const { layout } = stage;
  const { out } = expectOptions(stage.op, options, ['out']);
  const given = stage.perChannelOut('out', out);
  return launch(stage, (call) => {
    const [x, about] = [call.input(layout.view, layout.strides), call.input(centre)];
    const result = stage.channelResult(call, given);
    native.batchNormAverage(...layout.on(call), slot(x), optionalSlot(about), slot(result));
    return resultOf(out, result);
  });
}

/** Stage 1: each channel's mean. Average it across ranks. */
export const syncBnForwardMean = strict(function syncBnForwardMean(x: Tensor, options?: { out?: Tensor }): Tensor {
  return average(new Stage('syncBnForwardMean', 'x', x), undefined, options);
});

/** Stage 2: each channel's mean squared distance from `mean`. Average it across ranks. */
export const syncBnForwardVar = strict(function syncBnForwardVar(
  x: Tensor,
  mean: Tensor,
  options?: { out?: Tensor },
): Tensor {
  const stage = new Stage('syncBnForwardVar', 'x', x);
  return average(stage, stage.perChannel('mean', mean), options);
});

export interface ForwardOutputOptions {
  mean: Tensor;
  variance: Tensor;
  weight?: Tensor;
  bias?: Tensor;
  /** Updated in place. */
  runningMean?: Tensor;
  /** Updated in place, unbiased for `groupSize` ranks of this size. */
  runningVar?: Tensor;
  /** Added to the variance. @defaultValue 1e-5 */
  eps?: number;
  /** The batch's share of the running statistics. @defaultValue 0.1 */
  momentum?: number;
  /** The number of ranks. @defaultValue 1 */
  groupSize?: number;
  out?: { output?: Tensor; norm?: Tensor; std?: Tensor };
}

/** Stage 3: normalises x, and updates the running statistics. */
export const syncBnForwardOutput = strict(function syncBnForwardOutput(
  x: Tensor,
  options: ForwardOutputOptions,
): { output: Tensor; norm: Tensor; std: Tensor } & OpResults {
  const op = 'syncBnForwardOutput';
  const stage = new Stage(op, 'x', x);
  const { layout } = stage;
  const { view, wide } = layout;
  const chosen = expectOptions(op, options, [
    'mean',
    'variance',
    'weight',
    'bias',
    'runningMean',
    'runningVar',
    'eps',
    'momentum',
    'groupSize',
    'out',
  ]);
  const moments = [stage.perChannel('mean', chosen.mean), stage.perChannel('variance', chosen.variance)];
  const affine = [stage.optionalPerChannel('weight', chosen.weight), stage.optionalPerChannel('bias', chosen.bias)];
  const running = [
    stage.perChannelOut('runningMean', chosen.runningMean),
    stage.perChannelOut('runningVar', chosen.runningVar),
  ];
  const eps = expectNumber(op, 'eps', chosen.eps, NON_NEGATIVE, 1e-5);
  const momentum = expectNumber(op, 'momentum', chosen.momentum, FRACTION, 0.1);
  const groupSize = expectNumber(op, 'groupSize', chosen.groupSize, COUNT, 1);
  const out = expectOptions(op, chosen.out, ['output', 'norm', 'std'], 'out');
  const givenOutput = stage.optionalWritten('out.output', out.output, [view.dtype], view.shape);
  const givenNorm = stage.optionalWritten('out.norm', out.norm, [wide], view.shape);
  const givenStd = stage.perChannelOut('out.std', out.std);

  return launch(stage, (call) => {
    const input = call.input(view, layout.strides);
    const [mean, variance] = moments.map((table) => call.input(table));
    const [weight, bias] = affine.map((table) => call.input(table));
    const [runningMean, runningVar] = running.map((table) => call.output(table, { preserve: true }));
    const [output, norm] = [stage.fullResult(call, givenOutput, view.dtype), stage.fullResult(call, givenNorm, wide)];
    const std = stage.channelResult(call, givenStd);
    const statistics = layout.table(call, STATISTICS_ROWS);
    native.batchNormTrainOnGiven(
      ...layout.on(call),
      groupSize,
      slot(mean),
      slot(variance),
      slot(std),
      optionalSlot(weight),
      optionalSlot(bias),
      optionalSlot(runningMean),
      optionalSlot(runningVar),
      undefined,
      eps,
      momentum,
      slot(statistics),
    );
    native.batchNormOutput(
      ...layout.on(call),
      slot(input),
      slot(statistics),
      false,
      slot(output),
      undefined,
      undefined,
      undefined,
      slot(norm),
    );
    return results(
      { output: resultOf(out.output, output), norm: resultOf(out.norm, norm), std: resultOf(out.std, std) },
      Object.values(out),
    );
  });
});

/** Stage 4: the parameters' gradients. Average them across ranks. */
export const syncBnBackwardParam = strict(function syncBnBackwardParam(
  gradOutput: Tensor,
  norm: Tensor,
  options?: { out?: { weightGrad?: Tensor; biasGrad?: Tensor } },
): { weightGrad: Tensor; biasGrad: Tensor } & OpResults {
  const op = 'syncBnBackwardParam';
  const stage = new Stage(op, 'gradOutput', gradOutput);
  const { layout } = stage;
  const normalised = stage.norm(norm);
  const out = expectOptions(op, expectOptions(op, options, ['out']).out, ['weightGrad', 'biasGrad'], 'out');
  const given = [
    stage.perChannelOut('out.weightGrad', out.weightGrad),
    stage.perChannelOut('out.biasGrad', out.biasGrad),
  ];
  return launch(stage, (call) => {
    const [dy, x] = [layout.view, normalised].map((view) => call.input(view, layout.strides));
    const [weightGrad, biasGrad] = given.map((table) => stage.channelResult(call, table));
    native.batchNormGradientSums(...layout.on(call), slot(dy), slot(x), false, slot(weightGrad), slot(biasGrad), false);
    return results(
      { weightGrad: resultOf(out.weightGrad, weightGrad), biasGrad: resultOf(out.biasGrad, biasGrad) },
      Object.values(out),
    );
  });
});

/** Stage 5: the input's gradient. */
export const syncBnBackwardData = strict(function syncBnBackwardData(
  gradOutput: Tensor,
  options: { weight?: Tensor; weightGrad: Tensor; biasGrad: Tensor; norm: Tensor; std: Tensor; out?: Tensor },
): Tensor {
  const op = 'syncBnBackwardData';
  const stage = new Stage(op, 'gradOutput', gradOutput);
  const { layout } = stage;
  const chosen = expectOptions(op, options, ['weight', 'weightGrad', 'biasGrad', 'norm', 'std', 'out']);
  const scales = stage.optionalPerChannel('weight', chosen.weight);
  const tables = (['weightGrad', 'biasGrad', 'std'] as const).map((name) => stage.perChannel(name, chosen[name]));
  const normalised = stage.norm(chosen.norm);
  const given = stage.optionalWritten('out', chosen.out, [layout.view.dtype], layout.view.shape);
  return launch(stage, (call) => {
    const [dy, x] = [layout.view, normalised].map((view) => call.input(view, layout.strides));
    const weight = call.input(scales);
    const [weightGrad, biasGrad, std] = tables.map((table) => call.input(table));
    const dx = stage.fullResult(call, given, dy.dtype);
    const [statistics, corrections] = [layout.table(call, STATISTICS_ROWS), layout.table(call, CORRECTION_ROWS)];
    native.batchNormCorrectByGiven(
      ...layout.on(call),
      optionalSlot(weight),
      slot(weightGrad),
      slot(biasGrad),
      slot(std),
      slot(statistics),
      slot(corrections),
    );
    native.batchNormInputGradient(
      ...layout.on(call),
      slot(dy),
      slot(x),
      false,
      slot(statistics),
      slot(corrections),
      slot(dx),
    );
    return resultOf(chosen.out, dx);
  });
});
