import type { Handle } from '../../binding.js';
import { adopt, type Owner, release } from './collector.js';

/** The weight of a handle that holds a thread or a recording, where a tensor's or an event's is 1. */
export const HEAVY = 256;

/** A native object, released explicitly or else when this is garbage collected. */
export class Owned<Id extends Handle> implements Owner {
  released = false;
  position = 0;

  constructor(
    readonly id: Id,
    readonly weight = 1,
  ) {
    adopt(this);
  }

  dispose(): void {
    if (this.released) return;
    this.released = true;
    release(this);
  }
}

export interface Resource {
  readonly isDisposed?: boolean;
  dispose(): void;
}

/** Things that are disposed together. */
export class Resources implements Resource {
  #held: Resource[] | undefined;

  add<T extends Resource>(resource: T): T {
    if (this.#held) this.#held.push(resource);
    else this.#held = [resource];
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
    this.#held = undefined;
    if (held) for (const resource of held) resource.dispose();
  }
}
