import type { Gradient } from '../../autograd/gradient.js';
import { expectBoolean, expectOptions } from '../../runtime/arguments.js';
import { invalid, unexpected } from '../../runtime/errors.js';
import { evaluateInto, formulaOf } from '../../tensor/arithmetic.js';
import { atLeastAsWide, type DType, FLOATS } from '../../tensor/dtype.js';
import { type Reducer, reduceInto, tryPlainReduction } from '../../tensor/reduction.js';
import { broadcast } from '../../tensor/reshaping.js';
import { expectDim, type Shape } from '../../tensor/shape.js';
import { Tensor } from '../../tensor/tensor.js';
import { denseStrides, restride, type View } from '../../tensor/view.js';
import { defineOp, type Derivative, launch, NO_GRADIENT_NEEDED } from '../gateway.js';
import { type Launch, resultOf } from '../launch.js';
import type { Operands } from '../operands.js';
import { CountedExtreme } from './extremes.js';
import { stridesLike } from './results.js';

const MAX_INDEXED_LENGTH = 2 ** 31 - 1;
const OPTIONS = ['dim', 'keepDims', 'out'];
const SUM_OPTIONS = [...OPTIONS, 'accumulate'];
const DIV = formulaOf('div');

export interface ReduceOptions {
  /** The dim or dims to reduce. Without it, all are. */
  dim?: number | readonly number[];
  /**
   * Keeps each reduced dim, with extent 1.
   * @defaultValue false
   */
  keepDims?: boolean;
  /** Where the result goes. A float result may go to a wider dtype. */
  out?: Tensor;
}

export interface SumOptions extends ReduceOptions {
  /**
   * Adds the sum to `out` in place of overwriting it.
   * @defaultValue false
   */
  accumulate?: boolean;
}

export interface ArgOptions extends ReduceOptions {
  /**
   * The dim to search along.
   * @defaultValue -1
   */
  dim?: number;
}

export function expectAccumulate(op: string, options: { accumulate?: boolean; out?: Tensor }): boolean {
  const accumulate = expectBoolean(op, 'accumulate', options.accumulate, false);
  if (accumulate && options.out === undefined) throw invalid(op, 'accumulate needs an out tensor to add to');
  return accumulate;
}

function expectDims(op: string, dim: unknown, rank: number): readonly number[] | undefined {
  if (dim === undefined) return undefined;
  if (!Array.isArray(dim)) return [expectDim(op, 'dim', dim, rank)];
  // An empty list means every dim to PyTorch and none to NumPy.
  const dims = dim.length <= rank ? Array.from(dim, (each) => expectDim(op, 'each of dim', each, rank)) : [];
  if (dims.length === 0 || new Set(dims).size < dims.length)
    throw unexpected(op, 'dim', `one or more of the tensor's ${rank} dims, each once`, dim);
  return dims;
}

/** One call's checked arguments. */
class Reduction {
  readonly #keepDims: boolean;
  /** The result's. */
  readonly #shape: Shape;
  /** The input's shape, with 1 for each reduced dim. */
  readonly kept: Shape;
  /** How many elements go into each result. */
  readonly count: number = 1;

  constructor(
    readonly operands: Operands,
    readonly input: View,
    readonly dims: readonly number[] | undefined,
    readonly options: ReduceOptions,
  ) {
    this.#keepDims = expectBoolean(operands.op, 'keepDims', options.keepDims, false);
    const kept = input.shape.slice();
    const remaining = [];
    for (let dim = 0; dim < kept.length; dim++) {
      if (this.#reduces(dim)) {
        this.count *= kept[dim];
        kept[dim] = 1;
      } else {
        remaining.push(kept[dim]);
      }
    }
    this.kept = kept;
    this.#shape = this.#keepDims ? kept : remaining;
  }

  #reduces(dim: number): boolean {
    return this.dims?.includes(dim) ?? true;
  }

  /** A view of the result's shape, with the reduced dims put back. */
  withAllDims(view: View): View {
    if (this.#keepDims) return view;
    let next = 0;
    return restride(
      view,
      this.kept,
      this.kept.map((_, dim) => (this.#reduces(dim) ? 0 : view.strides[next++])),
    );
  }

  allocateResult(call: Launch, dtype: DType): View {
    return call.allocate(this.#shape, dtype, this.#keepDims ? stridesLike(this.input, this.#shape) : undefined);
  }

  run(reducer: Reducer, dtype: DType, accumulate: boolean, derivative: Derivative<Tensor> | undefined): Tensor {
    const { operands, input, kept } = this;
    const { out } = this.options;
    const shape = this.#shape;
    const given = operands.optionalWritten('out', out, dtype === 'int32' ? [dtype] : atLeastAsWide(dtype), shape);
    return launch(
      operands,
      (call) => {
        const result = given ?? this.allocateResult(call, dtype);
        if (!tryPlainReduction(operands.op, reducer, result, kept, input, accumulate))
          reduceInto(operands.op, reducer, this.withAllDims(result), input, accumulate);
        return resultOf(out, result);
      },
      derivative,
    );
  }
}

function expectReduction(
  operands: Operands,
  x: Tensor,
  options: ReduceOptions | undefined,
  known: string[],
): Reduction {
  const input = operands.tensor('x', x, FLOATS);
  const chosen = expectOptions(operands.op, options, known);
  return new Reduction(operands, input, expectDims(operands.op, chosen.dim, input.shape.length), chosen);
}

/** Every element gets its result's gradient divided by `divisor`, as a view that repeats it. */
function spreading(reduction: Reduction, divisor: number): Derivative<Tensor> {
  return (node, result) => {
    const { input } = reduction;
    const gradient = node.gradientOf(input) as Gradient;
    node.derive(result, (upstream) => {
      if (upstream.seed !== undefined && input.size === 1) {
        gradient.addSeed(upstream.seed);
        return;
      }
      launch({ op: node.op, place: gradient.place }, (call) => {
        const total = reduction.withAllDims(upstream.totalView());
        const share = divisor === 1 ? total : call.allocate(total.shape, total.dtype, denseStrides(total));
        if (share !== total) evaluateInto(node.op, DIV, share.dtype, share, [total, divisor]);
        gradient.addView(broadcast(node.op, 'the gradient', share, input.shape));
      });
    });
  };
}

/** The sum over `dim`, or of everything. */
export const sum = defineOp('sum', (operands, x: Tensor, options?: SumOptions): Tensor => {
  const reduction = expectReduction(operands, x, options, SUM_OPTIONS);
  const accumulate = expectAccumulate(operands.op, reduction.options);
  return reduction.run('sum', reduction.input.dtype, accumulate, operands.tracked && spreading(reduction, 1));
});

/** The mean over `dim`, or of everything. The mean of nothing is NaN. */
export const mean = defineOp('mean', (operands, x: Tensor, options?: ReduceOptions): Tensor => {
  const reduction = expectReduction(operands, x, options, OPTIONS);
  return reduction.run('mean', reduction.input.dtype, false, spreading(reduction, reduction.count));
});

function defineExtreme(op: 'max' | 'min') {
  return defineOp(op, (operands, x: Tensor, options?: ReduceOptions): Tensor => {
    const reduction = expectReduction(operands, x, options, OPTIONS);
    const { input } = reduction;
    if (reduction.count === 0) throw unexpected(op, 'the shape of x', 'one with no empty dim to reduce', input.shape);
    // With an `out`, `run` refuses what needs a gradient.
    if (!operands.tracked || reduction.options.out !== undefined)
      return reduction.run(op, input.dtype, false, () => undefined);
    let extreme: CountedExtreme;
    return launch(
      operands,
      (call) => {
        const result = reduction.allocateResult(call, input.dtype);
        extreme = new CountedExtreme(call, op, input, reduction.withAllDims(result));
        return Tensor.sharing(result);
      },
      (node, result) => {
        const gradient = node.gradientOf(input) as Gradient;
        extreme.save(node);
        node.derive(result, (upstream) => {
          launch({ op, place: gradient.place }, (call) => {
            extreme.backward(call, gradient, reduction.withAllDims(upstream.totalView()));
          });
        });
      },
    );
  });
}

/** The largest value over `dim`, or of everything; NaN if there is one. Equal values share the gradient. */
export const max = defineExtreme('max');
/** The smallest value over `dim`, or of everything; NaN if there is one. Equal values share the gradient. */
export const min = defineExtreme('min');

function defineSearch(op: 'argmax' | 'argmin') {
  return defineOp(op, (operands, x: Tensor, options?: ArgOptions): Tensor => {
    const input = operands.tensor('x', x, FLOATS);
    operands.atLeastDims('x', input, 1, '[..., length]');
    const chosen = expectOptions(op, options, OPTIONS);
    const last = input.shape.length - 1;
    const dim = chosen.dim === undefined ? last : expectDim(op, 'dim', chosen.dim, last + 1);
    const length = input.shape[dim];
    if (length < 1 || length > MAX_INDEXED_LENGTH)
      throw unexpected(
        op,
        `${dim === last ? 'the last dim' : `dim ${dim}`} of x`,
        `from 1 to ${MAX_INDEXED_LENGTH}`,
        length,
      );
    return new Reduction(operands, input, [dim], chosen).run(op, 'int32', false, NO_GRADIENT_NEEDED);
  });
}

/** Where the largest value along `dim` is, as int32. The first of equal values wins, and NaN beats every number. */
export const argmax = defineSearch('argmax');
/** Where the smallest value along `dim` is, as int32. The first of equal values wins, and NaN beats every number. */
export const argmin = defineSearch('argmin');
