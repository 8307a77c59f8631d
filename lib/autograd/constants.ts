import { type Resource, Resources } from '../runtime/owned.js';
import { addClaim, type Claim, openScopes } from '../runtime/scope.js';
import { Tensor } from '../tensor/tensor.js';
import type { View } from '../tensor/view.js';

/**
 * A custom op's backward function may close over any constant that the forward pass has made before it, such as a target
 * or a mask. This keeps those from their scopes until the backward pass is over.
 */
export class EarlierConstants extends Resources implements Claim {
  readonly #outerScopes = openScopes().length;
  readonly #constants = new Set<Resource>();
  /** How many of each scope's tensors have been looked at. */
  readonly #seen = new Map<Resource[], number>();

  keep(needsGradient: (view: View) => boolean): void {
    for (const made of openScopes().slice(this.#outerScopes)) {
      for (const tensor of made.slice(this.#seen.get(made))) {
        if (tensor instanceof Tensor && !tensor.isDisposed && !needsGradient(Tensor.viewOf('gradients', 'x', tensor)))
          this.#constants.add(tensor);
      }
      this.#seen.set(made, made.length);
      addClaim(made, this);
    }
  }

  wanted(): Iterable<Resource> {
    return this.#constants;
  }

  adopt(constant: Resource): void {
    this.add(constant);
  }
}
