// The softmax focal kernels, which cross entropy uses too.
import { native } from '../../runtime/addon.js';
import { coincide, overlaps } from '../../tensor/overlap.js';
import { contiguousStrides } from '../../tensor/shape.js';
import { isLaidOut, isPlain, optionalSlot, slot, type View } from '../../tensor/view.js';
import { type Classification, countLabels } from './classification.js';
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

/** Below this, copying rows together for the short-row kernel beats giving each a block. */
const FEWEST_CLASSES_WITH_GAPS = 513;

/** The elements between long rows that are evenly spaced, as in a slice of a padded vocabulary. Otherwise 0. */
function gapBetweenRows({ logits, dim, classes, inner, strides: working }: Classification): number {
  if (classes < FEWEST_CLASSES_WITH_GAPS || inner > 1 || isPlain(logits)) return 0;
  const strides = working ?? contiguousStrides(logits.shape);
  const nextRow = strides.findIndex((stride, along) => stride === classes && logits.shape[along] > 1);
  const pitch = nextRow < 0 ? 0 : logits.strides[nextRow];
  const padded = strides.map((stride, along) => (along === dim ? 1 : (stride / classes) * pitch));
  return pitch > classes && isLaidOut(logits, padded) ? pitch - classes : 0;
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
    // A gradient that takes the logits' place keeps their gaps, if nothing else that is read lies there.
    const out = request?.out;
    const isApart = (read: View | number | undefined) => typeof read !== 'object' || !overlaps(read, x);
    const keepsGaps =
      gap > 0 && out && coincide(out, x) && [y, weight, normalizer, request.scale, request.upstream].every(isApart);
    const results = prepareOutputs(
      call,
      layout,
      x,
      normalizer,
      reduced,
      keepsGaps ? { ...request, gradInPlace: true } : request,
    );
    native.softmaxFocalLoss(
      call.stream,
      problem.caller,
      rows,
      classes,
      problem.inner,
      gap,
      keepsGaps ? gap : 0,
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
