// The arguments that the focal losses and cross entropy share: logits, their labels, and how both lie in memory.
import { native } from '../../runtime/addon.js';
import { expectNumber, INTEGER, integersIn } from '../../runtime/arguments.js';
import { codesOf } from '../../runtime/enums.js';
import { invalid, show, unexpected } from '../../runtime/errors.js';
import { type DType, FLOATS, INTEGERS, wideOf } from '../../tensor/dtype.js';
import { expectDim, sameShape, type Shape } from '../../tensor/shape.js';
import { type Scalar, Tensor } from '../../tensor/tensor.js';
import { isPlain, optionalSlot, slot, type View } from '../../tensor/view.js';
import type { Launch } from '../launch.js';
import type { Operands } from '../operands.js';
import {
  expectNormalizer,
  expectReduction,
  type Normalizer,
  type OutputLayout,
  type Reduction,
  workingStrides,
} from './outputs.js';

export interface ClassificationOptions {
  /**
   * The dim of the classes. With 1, logits are [N, C, H, W] and labels [N, H, W]. Given, it makes the gradient and an
   * unreduced loss keep the logits' layout; otherwise they are row-major.
   * @defaultValue -1
   */
  dim?: number;
  /** A label, such as 255, that ignores its row as negative ones do. */
  ignoreIndex?: number;
  /** One for each class. A row takes its label's; with soft targets, each class's term takes its own. */
  weight?: Tensor;
  /**
   * How the rows' losses are combined.
   * @defaultValue 'mean'
   */
  reduction?: Reduction;
  /** What 'mean' divides by: a number, one element, or one for each index of dim 0. 0 counts as 1. */
  normalizer?: Scalar;
}

export const CLASSIFICATION_OPTIONS = ['dim', 'ignoreIndex', 'weight', 'reduction', 'normalizer'];
export const CLASSES = integersIn(1, 2 ** 30);

const CALLERS: Record<string, number> = codesOf('LabelledLoss', [
  'sigmoidFocalLoss',
  'sigmoidFocalLossWithGrad',
  'softmaxFocalLoss',
  'softmaxFocalLossWithGrad',
  'crossEntropy',
  'crossEntropyWithGrad',
]);
const LABEL_DTYPES: readonly DType[] = [...INTEGERS, ...FLOATS, 'bool'];

/** Undefined for a negative one, since those labels are always ignored. */
export function expectIgnoreIndex(op: string, ignoreIndex: unknown): number | undefined {
  const label = expectNumber(op, 'ignoreIndex', ignoreIndex, INTEGER, -1);
  return label < 0 ? undefined : label;
}

/** Queues the sum of the weights of the labels that count. */
export function countLabels(
  call: Launch,
  labels: View,
  { classes, ignoreIndex, weight }: { classes: number; ignoreIndex?: number; weight?: View },
  dtype: DType,
): View {
  const count = call.allocate([], dtype);
  native.countLabels(
    call.stream,
    labels.size,
    slot(labels),
    classes,
    ignoreIndex,
    weight?.size ?? 0,
    optionalSlot(weight),
    slot(count),
  );
  return count;
}

/** Checked arguments. Strides that are undefined are row-major. */
export class Classification {
  readonly logits: View;
  readonly dim: number;
  readonly classes: number;
  readonly rowShape: Shape;
  readonly rows: number;
  /** A class for each row, or if `soft` a target for each logit. */
  readonly labels: View;
  readonly soft: boolean;
  readonly ignoreIndex: number | undefined;
  readonly weight: View | undefined;
  readonly reduced: boolean;
  /** Undefined for the mean's own count. */
  readonly normalizer: Normalizer | undefined;
  /** The op's code, for the error that a bad label raises. */
  readonly caller: number;
  /** The kernels see logits laid out by `strides` as [rows / inner, classes, inner], and rows by `rowStrides`. */
  readonly strides: Shape | undefined;
  readonly rowStrides: Shape | undefined;
  readonly inner: number = 1;

  /** With `background`, the label `classes` is valid, and may have a weight. */
  constructor(operands: Operands, logits: Tensor, labels: Tensor, chosen: ClassificationOptions, background: boolean) {
    const { op } = operands;
    const x = (this.logits = operands.tensor('logits', logits, FLOATS));
    operands.atLeastDims('logits', x, 1, '[..., classes]');
    const dim = (this.dim =
      chosen.dim === undefined ? x.shape.length - 1 : expectDim(op, 'dim', chosen.dim, x.shape.length));
    const classes = (this.classes = expectNumber(
      op,
      chosen.dim === undefined ? 'the last dim of logits' : `dim ${dim} of logits`,
      x.shape[dim],
      CLASSES,
    ));
    this.rowShape = x.shape.toSpliced(dim, 1);
    this.rows = x.size / classes;
    this.caller = CALLERS[op];

    this.soft = !INTEGERS.includes(Tensor.viewOf(op, 'labels', labels).dtype);
    this.labels = operands.tensor('labels', labels, LABEL_DTYPES, this.soft ? undefined : this.rowShape);
    if (this.soft && !sameShape(this.labels.shape, x.shape)) {
      const wanted = `an integer one, since only labels of the logits' shape ${show(x.shape)} are soft targets and these are ${show(this.labels.shape)}`;
      throw unexpected(op, 'the dtype of labels', wanted, this.labels.dtype);
    }
    this.ignoreIndex = expectIgnoreIndex(op, chosen.ignoreIndex);
    if (this.soft && this.ignoreIndex !== undefined)
      throw invalid(op, `expected no ignoreIndex with soft targets, got ${this.ignoreIndex}`);

    const weight = (this.weight = operands.optional('weight', chosen.weight, FLOATS));
    if (weight) {
      const lengths = background && !this.soft ? [classes, classes + 1] : [classes];
      if (weight.shape.length !== 1 || !lengths.includes(weight.size))
        throw unexpected(op, 'the shape of weight', lengths.map((length) => `[${length}]`).join(' or '), weight.shape);
    }
    const reduction = expectReduction(op, chosen.reduction);
    this.reduced = reduction !== 'none';
    this.normalizer = expectNormalizer(operands, chosen.normalizer, reduction, dim > 0 ? x.shape[0] : undefined);

    const keepsLayout = chosen.dim !== undefined || operands.tracked !== undefined;
    if (!keepsLayout || x.size === 0 || (dim === x.shape.length - 1 && isPlain(x))) return;
    const strides = (this.strides = workingStrides(x, this.normalizer));
    this.rowStrides = strides.toSpliced(dim, 1).map((stride) => (stride > strides[dim] ? stride / classes : stride));
    if (classes > 1) this.inner = strides[dim];
  }

  get reads(): Record<string, View | number | undefined> {
    return { logits: this.logits, labels: this.labels, weight: this.weight, normalizer: this.normalizer };
  }

  /** For a loss with a term for each logit, or else for each row. */
  outputLayout(perLogit: boolean): OutputLayout {
    return {
      strides: this.strides,
      unreducedShape: perLogit ? this.logits.shape : this.rowShape,
      unreducedStrides: perLogit ? this.strides : this.rowStrides,
      lossDType: wideOf(this.logits.dtype),
    };
  }
}
