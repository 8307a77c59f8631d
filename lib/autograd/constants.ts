import { type Resource, Resources } from '../runtime/owned.js';
import { addClaim, type Claim, openScopes } from '../runtime/scope.js';
import { Tensor } from '../tensor/tensor.js';
import type { View } from '../tensor/view.js';

/**
 * A custom op's backward function may close over any constant that the forward pass has made before it, such as a target
 * or a mask. This keeps those from their scopes until the backward pass is over.
 */
export class EarlierConstants extends Resources implements Claim {
  readonly #constants = new Set<Resource>();
  /** The last tensor that has been looked at in each scope. An index would not do, since scopes drop disposed ones. */
  readonly #seen = new Map<Resource[], Resource | undefined>();

  /** The first `outerScopes` were open before the forward pass began. */
  constructor(private readonly outerScopes: number) {
    super();
  }

  keep(needsGradient: (view: View) => boolean): void {
    for (const made of openScopes().slice(this.outerScopes)) {
      const seen = this.#seen.get(made);
      for (const tensor of made.slice(seen ? made.lastIndexOf(seen) + 1 : 0)) {
        if (tensor instanceof Tensor && !tensor.isDisposed && !needsGradient(Tensor.viewOf('gradients', 'x', tensor)))
          this.#constants.add(tensor);
      }
      this.#seen.set(made, made.at(-1));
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
