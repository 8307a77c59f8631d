// The softmax focal kernels, which cross entropy uses too.
import { native } from '../../runtime/addon.js';
import { optionalSlot, slot } from '../../tensor/view.js';
import { type Classification, countLabels } from './classification.js';
import { gapBetweenRows, placeGradient } from './gaps.js';
import type { Loss, Pass } from './loss.js';
import { prepareOutputs } from './outputs.js';
import { stageTargets } from './pair.js';

export interface SoftmaxSettings {
  gamma: number;
  alpha: number | undefined;
  givenProbabilities: boolean;
  smoothing: number;
  /** Whether the mean is over the weights of the labels that count, in place of all rows. */
  meanOverCounted: boolean;
}

export function softmaxLoss(problem: Classification, settings: SoftmaxSettings): Loss {
  const { logits, labels, soft, classes, rows, ignoreIndex, strides } = problem;
  const layout = problem.outputLayout(false);
  const gap = gapBetweenRows(problem);

  const pass: Pass = (call, reduced, request) => {
    const x = call.input(logits, gap > 0 ? logits.strides : strides);
    const y = soft ? stageTargets(call, labels, strides) : call.input(labels, problem.rowStrides);
    const weight = call.input(problem.weight);
    const normalizer =
      problem.normalizer ??
      (settings.meanOverCounted && !soft
        ? countLabels(call, y, { classes, ignoreIndex, weight }, layout.lossDType)
        : rows);
    const [placed, gradGap] = placeGradient(x, gap, request, [y, weight, normalizer]);
    const results = prepareOutputs(call, layout, x, normalizer, reduced, placed);
    native.softmaxFocalLoss(
      call.stream,
      problem.caller,
      rows,
      classes,
      problem.inner,
      gap,
      gradGap,
      settings.givenProbabilities,
      settings.smoothing,
      slot(x),
      soft ? slot(y) : undefined,
      soft ? undefined : slot(y),
      ignoreIndex,
      weight?.size ?? 0,
      optionalSlot(weight),
      settings.gamma,
      settings.alpha,
      ...results.outputs,
    );
    return results;
  };
  return { x: logits, pass, reduced: problem.reduced, unreducedShape: layout.unreducedShape, reads: problem.reads };
}
