import { expectRecord } from '../runtime/arguments.js';
import { refuseInCapture, WOULD_WAIT } from '../runtime/capture.js';
import { invalid, show, unexpected, WarpstepError } from '../runtime/errors.js';
import { FLOATS, INTEGERS } from '../tensor/dtype.js';
import { readSync } from '../tensor/host-transfer.js';
import { sameShape, type Shape } from '../tensor/shape.js';
import { Tensor } from '../tensor/tensor.js';
import type { View } from '../tensor/view.js';

/**
 * Named tensors. `stateDict` gives views of the live state, for reading; they are not copies. `loadStateDict` is strict about keys and shapes,
 * copies in place (graphs stay valid), and changes nothing when it throws.
 */
export type StateDict = Record<string, Tensor>;

export const FORMAT_VERSION = 1;
export const VERSION_KEY = 'format_version';
const OP = 'loadStateDict';

export function shareAll(views: Iterable<readonly [string, View]>): StateDict {
  return Object.fromEntries(Array.from(views, ([key, view]) => [key, Tensor.sharing(view)]));
}

export function badState(problem: string): WarpstepError {
  return new WarpstepError('ERR_BAD_CHECKPOINT', `${OP}: ${problem}`);
}

/** Checks a state dict, entry by entry, before anything is copied from it. */
export class StateReader {
  readonly #left: Map<string, unknown>;

  constructor(state: StateDict) {
    refuseInCapture(OP, WOULD_WAIT);
    this.#left = new Map(Object.entries(expectRecord(OP, 'state', state)));
  }

  has(key: string): boolean {
    return this.#left.has(key);
  }

  take(key: string, shape: Shape, kind: 'float' | 'integer' = 'float'): View {
    if (!this.has(key)) throw invalid(OP, `expected state to have the key ${show(key)}, got none`);
    const name = `state[${show(key)}]`;
    const view = Tensor.viewOf(OP, name, this.#left.get(key));
    if (!sameShape(view.shape, shape)) throw unexpected(OP, `the shape of ${name}`, show(shape), view.shape);
    if (!(kind === 'float' ? FLOATS : INTEGERS).includes(view.dtype))
      throw unexpected(OP, `the dtype of ${name}`, `of the ${kind} kind`, view.dtype);
    this.#left.delete(key);
    return view;
  }

  takeNumbers(key: string, shape: Shape, kind?: 'float' | 'integer'): number[] {
    return Array.from(readSync(OP, this.take(key, shape, kind), 'float64') as Float64Array);
  }

  takeVersion(): void {
    const [version] = this.takeNumbers(VERSION_KEY, [], 'integer');
    if (version !== FORMAT_VERSION)
      throw badState(
        `the state has format version ${version}, and this warpstep reads ${FORMAT_VERSION}; upgrade warpstep`,
      );
  }

  expectNothingLeft(): void {
    if (this.#left.size > 0) throw invalid(OP, `state has unexpected keys: ${show([...this.#left.keys()])}`);
  }
}
