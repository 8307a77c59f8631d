// Ops as modules, so that a Sequential numbers its layers as PyTorch's does.
import { gelu, relu, sigmoid, silu, tanh } from '../ops/general/index.js';
import { expectChoice, expectOptions } from '../runtime/arguments.js';
import { unexpected } from '../runtime/errors.js';
import { scope } from '../runtime/scope.js';
import { expectAtMost, strictClass } from '../runtime/strict.js';
import { tryReshape } from '../tensor/reshaping.js';
import { sizeOf } from '../tensor/shape.js';
import { Tensor } from '../tensor/tensor.js';
import { Module, SETTINGS } from './module.js';

/** Gives a view of its input. */
export class Identity extends Module {
  forward(x: Tensor): Tensor {
    return Tensor.sharing(Tensor.viewOf('Identity.forward', 'x', x));
  }
}

/** [N, ...] becomes [N, the rest in row-major order]: a view where the strides allow it, or else a copy. */
export class Flatten extends Module {
  forward(x: Tensor): Tensor {
    const op = 'Flatten.forward';
    const view = Tensor.viewOf(op, 'x', x);
    if (view.shape.length === 0) throw unexpected(op, 'the shape of x', '[N, ...]', view.shape);
    const shape = [view.shape[0], sizeOf(view.shape.slice(1))];
    return scope(() => (tryReshape(view, shape) ? x : x.to()).reshape(shape));
  }
}

/** `relu` as a module. */
export class ReLU extends Module {
  forward(x: Tensor): Tensor {
    return relu(x);
  }
}

/** `silu` as a module. */
export class SiLU extends Module {
  forward(x: Tensor): Tensor {
    return silu(x);
  }
}

/** `sigmoid` as a module. */
export class Sigmoid extends Module {
  forward(x: Tensor): Tensor {
    return sigmoid(x);
  }
}

/** `tanh` as a module. */
export class Tanh extends Module {
  forward(x: Tensor): Tensor {
    return tanh(x);
  }
}

/** `gelu` as a module. */
export class GELU extends Module {
  readonly #options: { approximate: 'tanh' } | undefined;

  constructor(options?: { approximate?: 'none' | 'tanh' }) {
    super();
    const op = 'GELU';
    expectAtMost(op, 1, arguments);
    const chosen = expectOptions(op, options, ['approximate']);
    const approximate = expectChoice(op, 'approximate', chosen.approximate, ['none', 'tanh'] as const, 'none');
    this.#options = approximate === 'tanh' ? { approximate } : undefined;
  }

  forward(x: Tensor): Tensor {
    return gelu(x, this.#options);
  }

  /** @internal */
  override [SETTINGS](): unknown[] {
    return [this.#options ?? {}];
  }
}

for (const Layer of [Identity, Flatten, ReLU, SiLU, Sigmoid, Tanh, GELU]) strictClass(Layer, { sealed: {} });
