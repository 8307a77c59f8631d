// Ops as modules, so that a Sequential numbers its layers as PyTorch's does.
import { relu } from '../ops/general/index.js';
import { unexpected } from '../runtime/errors.js';
import { scope } from '../runtime/scope.js';
import { strictClass } from '../runtime/strict.js';
import { tryReshape } from '../tensor/reshaping.js';
import { sizeOf } from '../tensor/shape.js';
import { Tensor } from '../tensor/tensor.js';
import { Module } from './module.js';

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

export class ReLU extends Module {
  forward(x: Tensor): Tensor {
    return relu(x);
  }
}

for (const Layer of [Identity, Flatten, ReLU]) strictClass(Layer, { sealed: {} });
