// Each bucket of parameters is cut into one equal share per rank.
import { Averaging, type Exchange } from '../distributed/averaging.js';
import { ALIGNMENT, type Bucket, describeList, Packer, partition } from '../distributed/buckets.js';
import { Communicator } from '../distributed/communicator.js';
import type { Resources } from '../runtime/owned.js';
import { copy, fill, withTemporary } from '../tensor/copy.js';
import { BYTES, type DType, wideOf } from '../tensor/dtype.js';
import { roundUp } from '../tensor/shape.js';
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
  readonly averaging: Averaging;
  readonly sharding: NonNullable<Distribution['sharding']>;
  readonly #op: string;

  constructor(configuration: Configuration, control: Control, owner: Resources) {
    const { op, place, parameters, measuresNorm, gatherDType } = configuration;
    const communicator = (this.communicator = configuration.communicator ?? owner.add(new Communicator(place)));
    const [values, grads] = [parameters.map(({ value }) => value), parameters.map(({ grad }) => grad)];
    this.#op = `${op}.step`;
    const buckets = partition(values, (index) => `${values[index].dtype} ${wideOf(grads[index].dtype)}`);
    this.shares = buckets.map((bucket) => this.#takeShare(configuration, control, bucket, owner));
    this.parts = this.shares.flatMap(({ parts }) => [...parts.values()]);

    const description = `${describeList(grads)}${measuresNorm ? ', with a norm' : ''}${gatherDType ? `, gathered as ${gatherDType}` : ''}`;
    const exchanges = this.shares.toReversed().map((share) => this.#exchangeFor(share, grads));
    this.averaging = owner.add(new Averaging(this.#op, description, communicator, exchanges));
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

  #exchangeFor({ bucket, grads: packer, averaged }: Share, grads: readonly View[]): Exchange {
    const [op, { communicator }] = [this.#op, this];
    const reduceInto = (share: View) => {
      packer.withPacked(share.dtype, (flat) => {
        communicator.run(op, 'reduceScatter', flat, share, { reduction: 'mean' });
      });
    };
    return {
      grads: [...new Set(bucket.members.map(({ index }) => grads[index]))],
      run: reduceInto.bind(undefined, averaged),
      start: () =>
        withTemporary(op, communicator.place, averaged.shape, averaged.dtype, (share) => {
          reduceInto(share);
          share.storage.hold();
          return share;
        }),
      finish: copy.bind(undefined, op, averaged),
    };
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
