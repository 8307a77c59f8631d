// Helps to list calls. The same list is built at each size, with shapes and dtypes drawn from a seed.
import type { DType } from 'warpstep';
import { type Argument, type TensorSpec, tensorSpecsIn } from '../workloads/arguments.mjs';
import type { CallSpec } from '../workloads/call.mjs';
import { shrinkExtent, sizeOf, uniformFrom } from '../workloads/data.mjs';
import type { Spec } from '../workloads/index.mjs';
import { bytesPerElement } from '../workloads/reference.mjs';

export interface Case<S extends Spec = Spec> {
  name: string;
  family: string;
  spec: S;
  /** Arithmetic bounds it, so it has no floor. */
  computeBound?: boolean;
}

/** The bytes of a call's main tensor. A large one is several times any L2 cache; a tiny one has tiny extents too. */
const BYTES = { large: 2.1e8, medium: 2 ** 22, small: 2 ** 17, tiny: 0 };
export type Size = keyof typeof BYTES;

export const FLOATS: DType[] = ['bfloat16', 'float16', 'float32', 'float64'];

export interface Traits extends Pick<CallSpec, 'rereads' | 'bytes' | 'backwardBytes'>, Pick<Case, 'computeBound'> {
  /** Leaves out the case with a gradient. */
  forwardOnly?: boolean;
}

export const tensor = (shape: number[], dtype: DType, more?: Partial<TensorSpec>): TensorSpec => ({
  shape,
  dtype,
  ...more,
});

export const nameOf = (words: (string | false | 0 | undefined)[]) =>
  words.filter(Boolean).join(' ').replaceAll('float8_', '').replaceAll('float', 'f');

export class CaseBuilder {
  readonly cases: Case<CallSpec>[] = [];
  readonly #family: string;
  readonly #size: Size;
  readonly #uniform: () => number;

  constructor(family: string, size: Size, seed: number) {
    this.#family = family;
    this.#size = size;
    this.#uniform = uniformFrom(seed);
  }

  /** An integer drawn from `low` to `high`, evenly on a log scale. */
  between(low: number, high: number) {
    return Math.round(low * (high / low) ** this.#uniform());
  }

  /** One of the dtypes that models train in. */
  dtype() {
    return FLOATS[Math.floor(3 * this.#uniform())];
  }

  extent(usual: number) {
    return this.#size === 'tiny' ? shrinkExtent(usual) : usual;
  }

  /** `item` with a leading dim that makes it `share` of this size. */
  shape(item: number[], dtype: DType, share = 1) {
    const extents = item.map((extent) => this.extent(extent));
    const count = Math.ceil((share * BYTES[this.#size]) / (sizeOf(extents) * bytesPerElement(dtype)));
    return [count || 5, ...extents];
  }

  /** A tensor of `this.shape(item)`, in a drawn dtype unless `more` names one. */
  batchOf(item: number[], more?: Partial<TensorSpec>) {
    const dtype = more?.dtype ?? this.dtype();
    return tensor(this.shape(item, dtype), dtype, more);
  }

  /** Adds `callee(...args)`, alone and with its gradient. */
  add(callee: string, note: string, args: Argument[], { forwardOnly, computeBound, ...traits }: Traits = {}) {
    const first = tensorSpecsIn(args).at(0);
    for (const gradient of forwardOnly ? [false] : [false, true]) {
      const name = nameOf([callee, gradient && 'gradient', first?.dtype, first?.shape.join('x'), note]);
      const spec: CallSpec = { op: 'call', callee, args, gradient, ...traits };
      this.cases.push({ name, family: this.#family, spec, computeBound });
    }
  }
}
