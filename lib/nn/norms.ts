import { type Parameter, parameter } from '../autograd/parameter.js';
import { layerNorm } from '../ops/general/index.js';
import { COUNT, expectBoolean, expectNumber, expectOptions, NON_NEGATIVE } from '../runtime/arguments.js';
import { expectAtMost, strictClass } from '../runtime/strict.js';
import { full } from '../tensor/create.js';
import type { Tensor } from '../tensor/tensor.js';
import {
  defineField,
  defineParameters,
  expectPlacement,
  makeState,
  type Placement,
  PLACEMENT_OPTIONS,
} from './building.js';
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
    saved.dispose();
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

export interface LayerNormOptions extends Placement {
  /**
   * Added to the variance.
   * @defaultValue 1e-5
   */
  eps?: number;
  /**
   * Whether it adds a learnt bias.
   * @defaultValue true
   */
  bias?: boolean;
}

/** `layerNorm` over the last dim, with a learnt weight and bias. */
export class LayerNorm extends Module {
  declare eps: number;
  declare weight: Parameter;
  declare bias: Parameter | undefined;

  constructor(width: number, options?: LayerNormOptions) {
    super();
    const op = 'LayerNorm';
    expectAtMost(op, 2, arguments);
    const shape = [expectNumber(op, 'width', width, COUNT)];
    const chosen = expectOptions(op, options, [...PLACEMENT_OPTIONS, 'eps', 'bias']);
    defineField(this, 'eps', chosen.eps, (value) => expectNumber(op, 'eps', value, NON_NEGATIVE, 1e-5));
    const biased = expectBoolean(op, 'bias', chosen.bias, true);
    const placement = expectPlacement(op, chosen);
    const filled = (value: number) => parameter(full(shape, value, placement));
    defineParameters(
      op,
      this,
      makeState(op, () => ({ weight: filled(1), bias: biased ? filled(0) : undefined })),
    );
  }

  forward(x: Tensor): Tensor {
    return layerNorm(x, { weight: this.weight.value, bias: this.bias?.value, eps: this.eps });
  }

  /** @internal */
  override [SETTINGS](): unknown[] {
    return [...this.weight.value.shape, this.bias ? {} : { bias: false }];
  }
}

strictClass(BatchNorm, { sealed: {} });
strictClass(LayerNorm, { sealed: {} });
