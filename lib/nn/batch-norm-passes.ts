// SyncBatchNorm's forward and backward passes, on views that have been checked.
import type { NormalizerArguments } from '../../binding/batch-norm.js';
import type { Agreement } from '../distributed/agreement.js';
import type { Communicator } from '../distributed/communicator.js';
import { type ChannelLayout, CORRECTION_ROWS, MOMENT_ROWS, STATISTICS_ROWS } from '../ops/batch-norm/channels.js';
import type { Launch } from '../ops/launch.js';
import { native } from '../runtime/addon.js';
import { optionalSlot, slot, type View } from '../tensor/view.js';

export interface Ranks {
  communicator: Communicator;
  agreement: Agreement;
}

/** What a forward pass did, which its backward pass must match. */
export interface Mode {
  relu: boolean;
  residual: boolean;
  /** Absent on one rank, and in evaluation. */
  ranks: Ranks | undefined;
}

export interface Normalizer {
  weight: View | undefined;
  bias: View | undefined;
  runningMean: View;
  runningVar: View;
  /** Absent in evaluation. */
  batches: View | undefined;
  eps: number;
  /** Negative for a cumulative average. */
  momentum: number;
}

/** What a forward pass leaves for its backward pass. */
export interface Kept {
  input: View;
  statistics: View;
  /** Where the ReLU let values through. Without a residual, that is recomputed from the input. */
  mask: View | undefined;
}

function gatherMoments(call: Launch, { communicator, agreement }: Ranks, layout: ChannelLayout, input: View): View {
  const moments = call.allocate([MOMENT_ROWS, layout.channels], 'float64');
  const gathered = call.allocate([communicator.worldSize, ...moments.shape], 'float64');
  native.batchNormMoments(...layout.on(call), slot(input), slot(moments));
  agreement.together(call.op, `of ${layout.channels} channels`, () => {
    communicator.run(call.op, 'allGather', moments, gathered);
  });
  return gathered;
}

export function forwardPass(
  call: Launch,
  layout: ChannelLayout,
  residual: View | undefined,
  { relu, ranks }: Mode,
  layer: Normalizer,
): Kept & { output: View } {
  const input = call.input(layout.view, layout.strides);
  const addend = call.input(residual, layout.strides);
  const output = call.allocate(input.shape, input.dtype, layout.strides);
  const statistics = layout.table(call, STATISTICS_ROWS);
  const mask = addend && relu ? call.allocate([layout.maskBytes], 'uint8') : undefined;
  const [weight, bias] = [call.input(layer.weight), call.input(layer.bias)];
  const normalizer = (): NormalizerArguments => [
    optionalSlot(weight),
    optionalSlot(bias),
    slot(layer.runningMean),
    slot(layer.runningVar),
    optionalSlot(layer.batches),
    layer.eps,
    layer.momentum,
    slot(statistics),
  ];
  if (layer.batches && !ranks) {
    native.batchNormForwardAlone(
      ...layout.on(call),
      slot(input),
      slot(output),
      relu,
      ...normalizer(),
      optionalSlot(addend),
      optionalSlot(mask),
    );
    return { output, input, statistics, mask };
  }
  if (ranks) {
    const gathered = gatherMoments(call, ranks, layout, input);
    const { worldSize, failed } = ranks.communicator;
    native.batchNormTrainTogether(...layout.on(call), worldSize, slot(gathered), slot(failed), ...normalizer());
  } else {
    native.batchNormEvaluate(...layout.on(call), ...normalizer());
  }
  native.batchNormOutput(
    ...layout.on(call),
    slot(input),
    slot(statistics),
    relu,
    slot(output),
    optionalSlot(layer.batches),
    optionalSlot(addend),
    optionalSlot(mask),
  );
  return { output, input, statistics, mask };
}

export interface Wanted {
  input: boolean;
  weight: View | undefined;
  bias: View | undefined;
  accumulate: boolean;
}

/** `upstream` is one or two views whose sum is the output's gradient. */
export function backwardPass(
  call: Launch,
  layout: ChannelLayout,
  upstream: readonly View[],
  kept: Kept,
  mode: Mode,
  wanted: Wanted,
): { inputGrad: View | undefined; residualGrad: View } {
  const { strides } = layout;
  const [first, second] = [call.input(upstream[0], strides), call.input(upstream.at(1), strides)];
  const [x, statistics, mask] = [call.input(kept.input, strides), call.input(kept.statistics), call.input(kept.mask)];
  const weightGrad = call.output(wanted.weight, { preserve: wanted.accumulate });
  const biasGrad = call.output(wanted.bias, { preserve: wanted.accumulate });
  // The pass that sums the gradient also adds its terms and applies the mask, and leaves the result here.
  const dy = (second ?? mask) ? call.allocate(x.shape, x.dtype, strides) : first;
  const corrections = layout.table(call, CORRECTION_ROWS);
  const inputs = () => [...layout.on(call), slot(dy), slot(x), mode.relu && !mode.residual] as const;
  const parameterGrads = () => [optionalSlot(weightGrad), optionalSlot(biasGrad), wanted.accumulate] as const;
  const merge = () => [dy === first ? undefined : slot(first), optionalSlot(second), optionalSlot(mask)] as const;
  const sum = () => {
    native.batchNormGradientSums(...inputs(), ...parameterGrads(), slot(statistics), slot(corrections), ...merge());
  };
  if (!wanted.input) {
    sum();
    return { inputGrad: undefined, residualGrad: dy };
  }
  const dx = call.allocate(x.shape, x.dtype, strides);
  if (mode.ranks) {
    const { communicator, agreement } = mode.ranks;
    agreement.together(call.op, `of ${layout.channels} channels in ${layout.wide}`, () => {
      sum();
      communicator.run(call.op, 'allReduce', corrections, corrections);
    });
    native.batchNormInputGradient(...inputs(), slot(statistics), slot(corrections), slot(dx));
  } else {
    native.batchNormBackwardAlone(
      ...inputs(),
      slot(statistics),
      slot(corrections),
      slot(dx),
      ...parameterGrads(),
      ...merge(),
    );
  }
  return { inputGrad: dx, residualGrad: dy };
}
