import type { Parameter } from '../autograd/parameter.js';
import { expectAtMost, strictClass } from '../runtime/strict.js';
import type { Tensor } from '../tensor/tensor.js';
import { CONTENTS, Module, SETTINGS } from './module.js';
import { SyncBatchNorm, type SyncBatchNormOptions } from './sync-batch-norm.js';

/** `SyncBatchNorm` as a module: x is [N, C, ...], and in a group its statistics are those of all ranks' batches. */
export class BatchNorm extends Module {
  declare readonly weight: Parameter | undefined;
  declare readonly bias: Parameter | undefined;
  declare readonly runningMean: Tensor;
  declare readonly runningVar: Tensor;
  declare readonly momentum: number | null;
  declare readonly eps: number;
  readonly #norm: SyncBatchNorm;
  readonly #settings: unknown[];

  constructor(channels: number, options?: SyncBatchNormOptions) {
    super();
    expectAtMost('BatchNorm', 2, arguments);
    this.#norm = new SyncBatchNorm(channels, options);
    this.#settings = [channels, options?.activation ? { activation: options.activation } : {}];
  }

  static {
    for (const key of ['weight', 'bias', 'runningMean', 'runningVar', 'momentum', 'eps']) {
      Object.defineProperty(this.prototype, key, {
        get(this: BatchNorm): unknown {
          return Reflect.get(this.#norm, key);
        },
        set(this: BatchNorm, value: unknown) {
          Object.assign(this.#norm, { [key]: value });
        },
      });
    }
  }

  /** activation(norm(x) + residual), in one pass. */
  forward(x: Tensor, options?: { residual?: Tensor }): Tensor {
    const { output, saved } = this.#norm.forward(x, options);
    for (const tensor of Object.values(saved) as Tensor[]) tensor.dispose();
    return output;
  }

  /** @internal */
  override [CONTENTS](): unknown {
    return this.#norm;
  }

  /** @internal */
  override [SETTINGS](): unknown[] {
    return this.#settings;
  }
}

strictClass(BatchNorm, { sealed: {} });
