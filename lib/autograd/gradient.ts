// Where the contributions to one value's gradient meet.
import type { Place } from '../runtime/device.js';
import { addInto, sumInto } from '../tensor/arithmetic.js';
import { copy, fill, withTemporary } from '../tensor/copy.js';
import { atLeastAsWide, type DType } from '../tensor/dtype.js';
import { sameShape, type Shape, sizeOf } from '../tensor/shape.js';
import { Tensor } from '../tensor/tensor.js';
import { allocateView, denseStrides, isLaidOut, segment, type View } from '../tensor/view.js';
import type { Node } from './node.js';
import { joinSideStream } from './side-stream.js';

export const OP = 'gradients';

/** The loss's own gradient: `gradOutput`, as a number or one element. */
export type Seed = number | View;
/** Puts a contribution in `out`, or adds it to what is there. */
export type Producer<T> = (out: T, accumulate: boolean) => void;

export function store(out: View, contribution: View, accumulate: boolean): void {
  if (accumulate) addInto(OP, out, out, contribution);
  else copy(OP, out, contribution);
}

export abstract class Gradient {
  readonly shape: Shape;
  readonly dtype: DType;
  readonly place: Place;
  /** The gradient that holds the memory: itself, unless the value is a view of another. */
  readonly root: Gradient;
  /** Set as the backward pass is planned: the last node to add to it, or null if only the loss's own gradient does. */
  lastWriter: Node | null | undefined;

  constructor(
    protected readonly value: View,
    root?: Gradient,
  ) {
    this.root = root ?? this;
    this.shape = value.shape;
    this.dtype = value.dtype;
    this.place = value.storage.place;
  }

  /**
   * Adds a finished contribution, which the caller must not write afterwards. It may have another float dtype, and any
   * shape that the value broadcasts to, over which it is summed.
   */
  add(contribution: Tensor): void {
    this.addView(Tensor.viewOf(OP, 'a gradient', contribution));
  }

  /**
   * Lets an op write its contribution where it belongs, which saves a pass over it. `out` has the value's shape, its
   * dtype or a wider one, and any strides.
   */
  write(produce: Producer<Tensor>): void {
    this.writeView((view, accumulate) => {
      using out = Tensor.sharing(view);
      produce(out, accumulate);
    });
  }

  /** Adds the gradient of a sum that the value is a term of, without a launch where the shapes are equal. */
  pass(upstream: PendingGradient): void {
    if (upstream.seed !== undefined && sizeOf(upstream.shape) === sizeOf(this.shape)) this.addSeed(upstream.seed);
    else if (!sameShape(upstream.shape, this.shape)) this.addView(upstream.totalView());
    else for (const term of upstream.terms()) this.addView(term);
  }

  addView(contribution: View): void {
    if (contribution.storage.place !== this.place) {
      withTemporary(OP, this.place, contribution.shape, contribution.dtype, (moved) => {
        copy(OP, moved, contribution);
        this.addView(moved);
      });
    } else if (sameShape(contribution.shape, this.shape)) {
      this.addSameShape(contribution);
    } else {
      this.writeView((out, accumulate) => {
        sumInto(OP, out, contribution, accumulate);
      });
    }
  }

  /** For a contribution of the value's shape that may be written afterwards. */
  addCopyOf(contribution: View): void {
    const produce: Producer<View> = (out, accumulate) => {
      store(out, contribution, accumulate);
    };
    // Only a copy can cross devices, or resolve a lazy sign.
    if (contribution.storage.place === this.place && contribution.flags === 0) this.writeView(produce);
    else this.writeApart(produce);
  }

  addSeed(seed: Seed): void {
    withTemporary(OP, this.place, this.shape, this.dtype, (filled) => {
      if (typeof seed === 'number') fill(OP, filled, seed);
      else copy(OP, filled, segment(seed, 0, []));
      this.addView(filled);
    });
  }

  /** For a producer that cannot write where the contribution belongs. */
  protected writeApart(produce: Producer<View>): void {
    const apart = this.allocate();
    try {
      produce(apart, false);
      this.addSameShape(apart);
    } finally {
      apart.storage.dispose();
    }
  }

  /** Laid out like the value, so that a channels-last model stays channels-last going backward. */
  protected allocate(): View {
    return allocateView(OP, this.place, this.shape, this.dtype, denseStrides(this.value));
  }

  protected abstract addSameShape(contribution: View): void;
  abstract writeView(produce: Producer<View>): void;
}

/** Goes straight into the parameter's `grad`. */
export class ParameterGradient extends Gradient {
  constructor(
    value: View,
    readonly grad: View,
    /** Whether `grad` holds something to add to. */
    private started: boolean,
  ) {
    super(value);
  }

  protected addSameShape(contribution: View): void {
    joinSideStream(this.grad);
    store(this.grad, contribution, this.started);
    this.started = true;
  }

  writeView(produce: Producer<View>): void {
    joinSideStream(this.grad);
    if (!atLeastAsWide(this.dtype).includes(this.grad.dtype)) {
      this.writeApart(produce);
      return;
    }
    produce(this.grad, this.started);
    this.started = true;
  }

  finish(): void {
    if (!this.started) fill(OP, this.grad, 0);
  }
}

/** Whether nothing but its gradient holds the term, which may then be written in place. */
export function isOverwritable(term: View): boolean {
  // Adding in place rounds once, so a hold that only a captured step has must not decide this.
  joinSideStream(term);
  return term.storage.hasOneHolder && isLaidOut(term, denseStrides(term));
}

/**
 * The gradient of an op's result, until that op's backward pass takes it. It keeps up to two terms apart, since a
 * kernel that reads both saves the pass that would add them.
 */
export class PendingGradient extends Gradient {
  /** Set while the whole gradient is the loss's own, which then has cost no launch. */
  seed: Seed | undefined;
  #terms: View[] = [];

  get isEmpty(): boolean {
    return this.seed === undefined && this.#terms.length === 0;
  }

  /** The sum of the contributions, with the value's shape and dtype and any strides. */
  total(): Tensor {
    return Tensor.sharing(this.totalView());
  }

  totalView(): View {
    const terms = this.terms();
    if (terms.length === 1) return terms[0];
    const [first, second] = terms;
    const reused = [first, second].find(isOverwritable);
    const sum = reused ?? this.allocate();
    if (!reused) this.#terms.push(sum);
    addInto(OP, sum, first, second);
    for (const term of this.#terms) if (term !== sum) term.storage.dispose();
    this.#terms = [sum];
    return sum;
  }

  /** One or two views whose sum is the gradient. */
  terms(): readonly View[] {
    const { seed } = this;
    this.seed = undefined;
    if (seed !== undefined) super.addSeed(seed);
    return this.#terms;
  }

  override addSeed(seed: Seed): void {
    if (this.isEmpty) this.seed = seed;
    else super.addSeed(seed);
  }

  protected addSameShape(contribution: View): void {
    if (contribution.dtype !== this.dtype || contribution.flags !== 0) {
      this.writeApart((out) => {
        copy(OP, out, contribution);
      });
      return;
    }
    if (this.terms().length === 2) this.totalView();
    contribution.storage.hold();
    this.#terms.push(contribution);
  }

  writeView(produce: Producer<View>): void {
    const target = this.terms().find(isOverwritable);
    if (target) produce(target, true);
    else this.writeApart(produce);
  }

  dispose(): void {
    this.seed = undefined;
    while (this.#terms.length > 0) this.#terms.pop()?.storage.dispose();
  }
}
