import { unexpected } from '../runtime/errors.js';
import type { Resource } from '../runtime/owned.js';
import { collecting, scope, track } from '../runtime/scope.js';
import { strictClass } from '../runtime/strict.js';
import { Tensor } from '../tensor/tensor.js';
import { CONTENTS, Module } from './module.js';

/** A module that maps one tensor to another. */
export type Layer = Module & { forward(x: Tensor): Tensor };

function expectLayers(op: string, layers: readonly unknown[]): void {
  for (let index = 0; index < layers.length; index++) {
    const layer = layers[index];
    if (!(layer instanceof Module) || typeof Reflect.get(layer, 'forward') !== 'function')
      throw unexpected(op, `layer ${index}`, 'a Module with a forward method', layer);
  }
}

/** Runs layers one after another. Their keys are their positions. */
export class Sequential extends Module {
  readonly #layers: Layer[];

  constructor(...layers: Layer[]) {
    super();
    expectLayers('Sequential', layers);
    this.#layers = layers;
  }

  /** The array itself: a layer may be replaced or added. */
  get layers(): Layer[] {
    return this.#layers;
  }

  /** Each layer runs in a scope, which also frees the result of the layer before. */
  forward(x: Tensor): Tensor {
    const op = 'Sequential.forward';
    const input = Tensor.viewOf(op, 'x', x);
    expectLayers(op, this.#layers);
    // A tensor of its own, so that the result is never the caller's `x`.
    let latest = collecting(undefined, () => Tensor.sharing(input));
    let kept: Resource[] = [latest];
    for (const layer of this.#layers) {
      const earlier = kept;
      latest = collecting((kept = []), () =>
        scope(() => {
          earlier.forEach(track);
          return layer.forward(latest);
        }),
      );
    }
    kept.forEach(track);
    return latest;
  }

  /** @internal */
  override [CONTENTS](): unknown {
    return this.#layers;
  }
}

strictClass(Sequential, { sealed: {} });
