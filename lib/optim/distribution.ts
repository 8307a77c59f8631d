// How an optimizer's work is spread over ranks.
import { Averaging, type Exchange } from '../distributed/averaging.js';
import { describeList, inPlaceCollective, Packer, partition } from '../distributed/buckets.js';
import type { Communicator } from '../distributed/communicator.js';
import type { Resources } from '../runtime/owned.js';
import { wideOf } from '../tensor/dtype.js';
import type { View } from '../tensor/view.js';
import type { Control } from './control.js';
import type { Part } from './moments.js';
import type { Configuration } from './options.js';

// 16 MB of float32: enough to keep the links busy, and small enough that most of a model overlaps with its backward pass.
const AVERAGED_TOGETHER = 2 ** 22;
const MEAN = { reduction: 'mean' } as const;

export interface Distribution {
  /** What this rank steps. */
  readonly parts: readonly Part[];
  /** Fills each part's gradient with the mean over the ranks. Absent where there is nothing to do. */
  readonly averaging?: Averaging;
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

function averageInPlace(op: string, communicator: Communicator, grads: readonly View[], owner: Resources): Averaging {
  // Filled from the end, so that the bucket which a backward pass finishes last is the one that is not full.
  const views = grads.toReversed();
  const wireOf = (index: number) => wideOf(views[index].dtype);
  const reduce = (flat: View) => {
    communicator.run(op, 'allReduce', flat, flat, MEAN);
  };
  const exchanges = partition(views, wireOf, AVERAGED_TOGETHER).map((bucket): Exchange => {
    const packer = new Packer(op, communicator.place, views, bucket, owner);
    const wire = wireOf(bucket.members[0].index);
    return {
      grads: bucket.members.map(({ index }) => views[index]),
      run: inPlaceCollective(communicator, views, bucket, wire, () => packer, reduce),
      start: () => packer.pack(wire, reduce),
      finish(average) {
        packer.unpack(average, communicator.failed);
      },
    };
  });
  return owner.add(new Averaging(op, `(mean) ${describeList(grads)}`, communicator, exchanges));
}

/** Every rank steps every parameter. */
export const replicate: Distribute = ({ op, communicator, parameters }, _control, owner) => {
  const grads = [...new Set(parameters.map(({ grad }) => grad))];
  return {
    parts: parameters.map((parameter, index) => ({ ...parameter, index, start: 0 })),
    averaging: communicator && averageInPlace(`${op}.step`, communicator, grads, owner),
  };
};
