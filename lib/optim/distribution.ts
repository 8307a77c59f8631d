// How an optimizer's work is spread over ranks.
import type { Agreement } from '../distributed/agreement.js';
import { fuse } from '../distributed/buckets.js';
import type { Resources } from '../runtime/owned.js';
import type { View } from '../tensor/view.js';
import type { Control } from './control.js';
import type { Part } from './moments.js';
import type { Configuration } from './options.js';

export interface Distribution {
  /** What this rank steps. */
  readonly parts: readonly Part[];
  /** Averages each part's gradient over the ranks, and then calls `step`. */
  withAveragedGradients(agreement: Agreement | undefined, step: () => void): void;
  /** Only where ranks step different parts. */
  readonly sharding?: {
    /** Rank and world size. */
    readonly identity: readonly [number, number];

    sumAcrossRanks(value: View): void;
    /** Gives every rank the new values, unless the flag is set. */
    publish(skipFlag: View): void;
  };
}

export type Distribute = (configuration: Configuration, control: Control, owner: Resources) => Distribution;

/** Every rank steps every parameter. */
export function replicate(
  { op, communicator, parameters }: Configuration,
  _control: Control,
  owner: Resources,
): Distribution {
  const grads = [...new Set(parameters.map(({ grad }) => grad))];
  return {
    parts: parameters.map((parameter, index) => ({ ...parameter, index, start: 0 })),
    withAveragedGradients: communicator
      ? fuse(`${op}.step`, communicator, 'allReduce', grads, { reduction: 'mean' }, owner)
      : (_agreement, step) => {
          step();
        },
  };
}
