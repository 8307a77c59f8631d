import type { Handle } from '../../binding.js';
import { native } from './addon.js';

const forgotten = new FinalizationRegistry<Handle>((id) => {
  native.releaseCollected(id);
});

// Registering costs as much as an allocation, and finalizers never run inside synchronous code anyway. So an object is
// registered only if it outlives the code that made it.
const young: Owned<Handle>[] = [];
let registrationIsDue = false;
const REGISTERED = -1;

/** A native object, released explicitly or else when this is garbage collected. */
export class Owned<Id extends Handle> {
  released = false;
  #placeAmongYoung = young.push(this) - 1;

  constructor(readonly id: Id) {
    if (registrationIsDue) return;
    registrationIsDue = true;
    queueMicrotask(() => {
      registrationIsDue = false;
      for (const survivor of young.splice(0)) {
        survivor.#placeAmongYoung = REGISTERED;
        forgotten.register(survivor, survivor.id, survivor);
      }
    });
  }

  dispose(): void {
    if (this.released) return;
    this.released = true;
    if (this.#placeAmongYoung === REGISTERED) {
      forgotten.unregister(this);
    } else {
      const last = young[young.length - 1];
      last.#placeAmongYoung = this.#placeAmongYoung;
      young[last.#placeAmongYoung] = last;
      young.pop();
    }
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
