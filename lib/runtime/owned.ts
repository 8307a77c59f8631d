import type { Handle } from '../../binding.js';
import { native } from './addon.js';

const forgotten = new FinalizationRegistry<Handle>((id) => {
  native.releaseCollected(id);
});

/** A native object, released explicitly or else when this is garbage collected. */
export class Owned<Id extends Handle> {
  released = false;

  constructor(readonly id: Id) {
    forgotten.register(this, id, this);
  }

  dispose(): void {
    if (this.released) return;
    this.released = true;
    forgotten.unregister(this);
    native.release(this.id);
  }
}

export interface Resource {
  dispose(): void;
}

/** Things that are disposed together. */
export class Resources implements Resource {
  #held: Resource[] = [];

  add<T extends Resource>(resource: T): T {
    this.#held.push(resource);
    return resource;
  }

  /** Disposes everything if `build` throws, so that a failed constructor leaves nothing behind. */
  guard<T>(build: () => T): T {
    try {
      return build();
    } catch (error) {
      this.dispose();
      throw error;
    }
  }

  dispose(): void {
    const held = this.#held;
    this.#held = [];
    for (const resource of held) resource.dispose();
  }
}
