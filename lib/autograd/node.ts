import { invalid } from '../runtime/errors.js';
import { Resources } from '../runtime/owned.js';
import { collecting } from '../runtime/scope.js';
import type { Storage } from '../tensor/storage.js';
import { Tensor } from '../tensor/tensor.js';
import type { View } from '../tensor/view.js';
import { type Gradient, type ParameterGradient, PendingGradient } from './gradient.js';

/** Hands the inputs their gradients, given the result's. It runs in a scope, and its ops are not recorded. */
export type Backward = (upstream: PendingGradient) => void;

/** An argument that needs a gradient. */
export interface Tracked {
  name: string;
  view: View;
  gradient: Gradient;
  /** Whether the op has asked for the gradient. */
  claimed: boolean;
}

export interface Step {
  output: View;
  upstream: PendingGradient;
  backward: Backward;
}

/** One op on the tape. It holds what its backward pass reads, so the user may dispose anything. */
export class Node extends Resources {
  /** Set by `derive`. */
  step: Step | undefined;
  /** The parameters whose gradients it is the last to add to. */
  readonly completes: ParameterGradient[] = [];
  readonly #saved: { name: string; storage: Storage; version: number }[] = [];

  constructor(
    readonly op: string,
    readonly inputs: readonly Tracked[],
  ) {
    super();
  }

  /** Where an argument's gradient goes, if it needs one. One that needs it and is never asked for is an error. */
  gradientOf(argument: View | number | undefined): Gradient | undefined {
    let gradient: Gradient | undefined;
    for (const input of this.inputs) {
      if (input.view !== argument) continue;
      input.claimed = true;
      gradient = input.gradient;
    }
    return gradient;
  }

  /** Keeps a value for the backward pass, which fails if it has been written by then. */
  save(name: string, value: View | Tensor): Tensor {
    const view = value instanceof Tensor ? Tensor.viewOf(this.op, name, value) : value;
    this.#saved.push({ name, storage: view.storage, version: view.storage.version });
    return this.add(collecting(undefined, () => Tensor.sharing(view)));
  }

  /** Says that `result`, which is new, has this backward pass. */
  derive(result: Tensor, backward: Backward): void {
    const output = Tensor.viewOf(this.op, 'the result', result);
    this.step = { output, upstream: this.add(new PendingGradient(output)), backward };
  }

  expectUnchanged(): void {
    const written = this.#saved.find(({ storage, version }) => storage.version !== version);
    if (written) {
      throw invalid(
        this.op,
        `expected ${written.name} to be unchanged until the backward pass, got one that was written in place; write to a copy`,
      );
    }
  }
}
