// Each bucket of parameters is cut into one equal share per rank.
import type { Agreement } from '../distributed/agreement.js';
import { ALIGNMENT, type Bucket, describeList, Packer, partition, roundUp } from '../distributed/buckets.js';
import { Communicator } from '../distributed/communicator.js';
import type { Resources } from '../runtime/owned.js';
import { fill, withTemporary } from '../tensor/copy.js';
import { BYTES, type DType, wideOf } from '../tensor/dtype.js';
import { allocateView, segment, type View } from '../tensor/view.js';
import type { Control } from './control.js';
import type { Distribution } from './distribution.js';
import type { Part } from './moments.js';
import type { Configuration } from './options.js';

export interface Share {
  /** Padded to worldSize shares. */
  bucket: Bucket;
  /** This rank's parts, by where they start in its share. */
  parts: Map<number, Part>;
  averaged: View;
  outgoing: View;
  grads: Packer;
  values: Packer;
}

export class Shards implements Distribution {
  readonly communicator: Communicator;
  readonly shares: Share[];
  readonly parts: Part[];
  readonly sharding: NonNullable<Distribution['sharding']>;
  readonly #op: string;
  readonly #description: string;

  constructor(configuration: Configuration, control: Control, owner: Resources) {
    const { op, place, parameters, measuresNorm, gatherDType } = configuration;
    const communicator = (this.communicator = configuration.communicator ?? owner.add(new Communicator(place)));
    const [values, grads] = [parameters.map(({ value }) => value), parameters.map(({ grad }) => grad)];
    this.#op = `${op}.step`;
    const buckets = partition(values, (index) => `${values[index].dtype} ${wideOf(grads[index].dtype)}`);
    this.shares = buckets.map((bucket) => this.#takeShare(configuration, control, bucket, owner));
    this.parts = this.shares.flatMap(({ parts }) => [...parts.values()]);

    this.#description = `${describeList(grads)}${measuresNorm ? ', with a norm' : ''}${gatherDType ? `, gathered as ${gatherDType}` : ''}`;
    this.sharding = {
      identity: [communicator.rank, communicator.worldSize],

      sumAcrossRanks: (value) => {
        communicator.run(this.#op, 'allReduce', value, value);
      },
      publish: (skipFlag) => {
        this.#publish(skipFlag);
      },
    };
  }

  #takeShare(
    { op, place, parameters, gatherDType }: Configuration,
    control: Control,
    { size, members }: Bucket,
    owner: Resources,
  ): Share {
    const { rank, worldSize } = this.communicator;
    const length = roundUp(size / worldSize, ALIGNMENT);
    const bucket = { size: length * worldSize, members };
    const hold = (dtype: DType) => {
      const view = allocateView(op, place, [length], dtype);
      owner.add(view.storage);
      fill(op, view, 0);
      return view;
    };
    const first = parameters[members[0].index];
    const averaged = hold(wideOf(first.grad.dtype));
    const outgoing = hold(BYTES[first.value.dtype] === 2 ? (gatherDType ?? first.value.dtype) : first.value.dtype);

    const parts = new Map<number, Part>();
    for (const { index, offset } of members) {
      const { value, group, position } = parameters[index];
      const [begin, end] = [Math.max(offset, rank * length), Math.min(offset + value.size, (rank + 1) * length)];
      if (begin >= end) continue;
      const [start, inShare, shape] = [begin - offset, begin - rank * length, [end - begin]];
      parts.set(inShare, {
        index,
        start,
        group,
        position,
        value: segment(value, start, shape),
        grad: segment(averaged, inShare, shape),
        copy: segment(outgoing, inShare, shape),
      });
    }
    const packer = (field: 'value' | 'grad', skipFlagOf?: (index: number) => View) =>
      new Packer(
        this.#op,
        place,
        parameters.map((parameter) => parameter[field]),
        bucket,
        owner,
        skipFlagOf,
      );
    // Nothing is put in `outgoing` for a frozen group.
    const values = packer('value', (index) => control.groups.field(parameters[index].group, 'frozen'));
    return { bucket, parts, averaged, outgoing, grads: packer('grad'), values };
  }

  withAveragedGradients(agreement: Agreement | undefined, step: () => void): void {
    (agreement ?? this.communicator).together(this.#op, this.#description, () => {
      for (const { grads, averaged } of this.shares) {
        grads.withPacked(averaged.dtype, (flat) => {
          this.communicator.run(this.#op, 'reduceScatter', flat, averaged, { reduction: 'mean' });
        });
      }
      step();
    });
  }

  #publish(skipFlag: View): void {
    for (const { bucket, outgoing, values } of this.shares) {
      withTemporary(this.#op, this.communicator.place, [bucket.size], outgoing.dtype, (flat) => {
        this.communicator.run(this.#op, 'allGather', outgoing, flat, { failed: skipFlag });
        values.unpack(flat, skipFlag);
      });
    }
  }
}
