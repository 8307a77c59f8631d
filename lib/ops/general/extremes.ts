// max and min where a gradient is needed. The forward pass counts the elements that equal each result, so that the
// backward pass can share the gradient among them in one more pass over x.
import type { Gradient } from '../../autograd/gradient.js';
import type { Node } from '../../autograd/node.js';
import { native } from '../../runtime/addon.js';
import { evaluateInto, formulaOf } from '../../tensor/arithmetic.js';
import { BYTES, wideOf } from '../../tensor/dtype.js';
import { longestRunOf, REDUCERS, reduceInto, runsOf } from '../../tensor/reduction.js';
import { sameShape, type Shape } from '../../tensor/shape.js';
import { denseStrides, isLaidOut, optionalSlot, restride, segment, slot, type View } from '../../tensor/view.js';
import type { Launch } from '../launch.js';
import { contribute, stridesLike } from './results.js';

const [DIV, TIES, WHERE] = ['div', 'ties', 'where'].map(formulaOf);

/** The backward kernel reads rows with gaps between them only if they are this long. */
const SHORTEST_PADDED_ROW = 64;
/** One result of so many elements is found by pieces, so that the backward pass reads only the pieces that hold it. */
const LEAST_FOR_PIECES = 2 ** 20;
const PIECE_BYTES = 2 ** 16;
/** In 16-bit rows up to this long, it is quicker to count the ties in the backward pass. */
const LONGEST_RECOUNTED = 4096;

/** Elements of x from `start` on, as [outer, length, inner] with `gap` after each slab. Their results start at `first`. */
interface Part {
  start: number;
  first: number;
  outer: number;
  length: number;
  inner: number;
  gap: number;
}

/** The pass over x. If it leaves dims to reduce, further passes work on its far fewer results. */
interface Pass {
  /** How x must be laid out. */
  strides: Shape;
  parts: Part[];
  /** Of the results. */
  shape: Shape;
  resultStrides: Shape;
}

function passInPieces({ size, dtype, strides }: View): Pass {
  const piece = PIECE_BYTES / BYTES[dtype];
  const whole = Math.floor(size / piece);
  const parts = [{ start: 0, first: 0, outer: whole, length: piece, inner: 1, gap: 0 }];
  if (size % piece > 0) parts.push({ ...parts[0], start: whole * piece, first: whole, outer: 1, length: size % piece });
  return {
    strides,
    parts,
    shape: strides.map((_, dim) => (dim === 0 ? Math.ceil(size / piece) : 1)),
    resultStrides: strides.map(() => 1),
  };
}

function planPass(x: View, kept: Shape): Pass {
  const dense = restride(x, x.shape, denseStrides(x));
  if (x.size === 0) return { strides: x.strides, parts: [], shape: kept, resultStrides: stridesLike(x, kept) };
  const { dims, length, stride: inner } = longestRunOf(runsOf(dense, kept)[1]);
  const shape = x.shape.map((extent, dim) => (dims.includes(dim) ? 1 : extent));
  const part = { start: 0, first: 0, outer: x.size / length / inner, length, inner, gap: 0 };
  const pass = { strides: dense.strides, parts: [part], shape, resultStrides: stridesLike(dense, shape) };
  if (length === x.size && length >= LEAST_FOR_PIECES) return passInPieces(dense);
  if (inner > 1 || length < SHORTEST_PADDED_ROW || x.flags !== 0 || isLaidOut(x, dense.strides)) return pass;
  const [rows, along] = runsOf(x, shape);
  if (rows.length !== 1 || along.length !== 1 || along[0].stride !== 1 || rows[0].stride < length) return pass;
  return { ...pass, strides: x.strides, parts: [{ ...part, gap: rows[0].stride - length }] };
}

const from = (view: View, start: number) => (start === 0 ? view : segment(view, start, []));

/** One call, from its forward pass to its backward pass. Views of its result have x's rank. */
export class CountedExtreme {
  readonly #pass: Pass;
  readonly #isOnlyPass: boolean;
  /** The result, the results of the pass over x, and how many elements equal each of those. */
  readonly #saved: { result: View; picked: View; ties: View | undefined };

  /** Runs the forward pass. */
  constructor(
    call: Launch,
    op: 'max' | 'min',
    readonly x: View,
    result: View,
  ) {
    const { strides, parts, shape, resultStrides } = (this.#pass = planPass(x, result.shape));
    this.#isOnlyPass = sameShape(shape, result.shape);
    const values = call.input(x, strides);
    const fits = this.#isOnlyPass && isLaidOut(result, resultStrides);
    const picked = fits ? result : call.allocate(shape, x.dtype, resultStrides);
    // Beside short rows, wide counts would be much of the traffic.
    const countsFew = this.#isOnlyPass && parts.every(({ length }) => length < 256);
    const recounts =
      this.#isOnlyPass &&
      BYTES[x.dtype] === 2 &&
      parts.every(({ length, inner }) => inner === 1 && length <= LONGEST_RECOUNTED);
    const ties = recounts ? undefined : call.allocate(shape, countsFew ? 'uint8' : wideOf(x.dtype), resultStrides);
    for (const { start, first, outer, length, inner, gap } of parts) {
      native.extreme(
        call.stream,
        REDUCERS[op],
        outer,
        length,
        inner,
        length * inner + gap,
        inner,
        slot(from(values, start)),
        slot(from(picked, first)),
        optionalSlot(ties && from(ties, first)),
      );
    }
    if (!fits) reduceInto(op, op, result, picked, false);
    this.#saved = { result, picked, ties };
  }

  save(node: Node): void {
    const { result, picked, ties } = this.#saved;
    node.save('x', this.x);
    node.save('the result', result);
    if (picked !== result) node.save('the partial results', picked);
    if (ties) node.save('the ties', ties);
  }

  /** `grad` is the result's gradient. */
  backward(call: Launch, gradient: Gradient, grad: View): void {
    const { strides, parts, resultStrides } = this.#pass;
    const { picked, ties } = this.#saved;
    const values = call.input(this.x, strides);
    const shares = this.#isOnlyPass ? call.input(grad, resultStrides) : this.#shareAmongPartials(call, grad);
    contribute(call, gradient, denseStrides(this.x), (term) => {
      for (const { start, first, outer, length, inner, gap } of parts) {
        native.extremeBackward(
          call.stream,
          outer,
          length,
          inner,
          gap,
          ties === undefined,
          slot(from(values, start)),
          slot(from(picked, first)),
          slot(from(shares, first)),
          optionalSlot(this.#isOnlyPass ? ties : undefined),
          slot(from(term, start)),
        );
      }
    });
  }

  /** What each element that equals a partial result gets, which is 0 unless that equals the final one. */
  #shareAmongPartials(call: Launch, grad: View): View {
    const { op } = call;
    const { result, picked, ties } = this.#saved;
    const { dtype } = picked;
    const wide = wideOf(dtype);
    const marks = call.allocate(picked.shape, wide, picked.strides);
    evaluateInto(op, TIES, dtype, marks, [picked, result]);
    const each = call.allocate(result.shape, wide, stridesLike(marks, result.shape));
    reduceInto(op, 'sum', each, marks, false, ties);
    evaluateInto(op, DIV, dtype, each, [grad, each]);
    const shares = call.allocate(picked.shape, dtype, picked.strides);
    evaluateInto(op, WHERE, dtype, shares, [marks, each, 0]);
    return shares;
  }
}
