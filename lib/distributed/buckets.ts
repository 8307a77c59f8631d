// Packs many tensors into a few flat arrays, so that a list takes a few collectives.
import type { ListId } from '../../binding.js';
import { createList } from '../ops/tables.js';
import { native } from '../runtime/addon.js';
import type { Place } from '../runtime/device.js';
import { show } from '../runtime/errors.js';
import type { Owned, Resources } from '../runtime/owned.js';
import { streamFor } from '../runtime/stream.js';
import { fill } from '../tensor/copy.js';
import { type DType, FLOATS, wideOf } from '../tensor/dtype.js';
import { roundUp } from '../tensor/shape.js';
import { allocateView, isPlain, optionalSlot, segment, slot, type View } from '../tensor/view.js';
import { shortHash } from './agreement.js';
import type { CollectiveOptions, Communicator, ReduceOp } from './communicator.js';

// Bounds the temporary that a bucket travels in. With the alignment, it also fixes what each rank's saved shard holds.
const BUCKET_ELEMENTS = 2 ** 25;
export const ALIGNMENT = 8;

export interface Bucket {
  /** In elements, with any gaps. */
  size: number;
  members: { index: number; offset: number }[];
}

/** Fills buckets in order; tensors share one only if they have the same key. Empty ones are left out. */
export function partition(
  views: readonly View[],
  keyOf: (index: number) => string,
  capacity = BUCKET_ELEMENTS,
): Bucket[] {
  const buckets: Bucket[] = [];
  const filling = new Map<string, Bucket>();
  views.forEach(({ size }, index) => {
    if (size === 0) return;
    let bucket = filling.get(keyOf(index));
    if (!bucket || bucket.size + size > capacity) {
      bucket = { size: 0, members: [] };
      buckets.push(bucket);
      filling.set(keyOf(index), bucket);
    }
    const offset = roundUp(bucket.size, ALIGNMENT);
    bucket.members.push({ index, offset });
    bucket.size = offset + size;
  });
  return buckets;
}

/** What a dtype is reduced in, so that partial sums neither round to 16 bits nor wrap. */
export function reducedAs(dtype: DType, reduction: ReduceOp): DType {
  if (reduction === 'min' || reduction === 'max') return dtype;
  if (FLOATS.includes(dtype)) return wideOf(dtype);
  return reduction === 'mean' ? 'int64' : dtype;
}

function describeValues({ dtype, shape }: View): string {
  return `${dtype} ${show(shape)}`;
}

/** For a dense view that travels in the order of its memory. */
function describeMemory(view: View): string {
  if (isPlain(view)) return describeValues(view);
  return `${describeValues(view)} with strides ${show(view.strides.map((stride, dim) => (view.shape[dim] > 1 ? stride : 0)))}`;
}

/** Tells lists apart, for ranks to agree on. */
export function describeList(views: readonly View[], describe = describeValues): string {
  const each = views.map(describe);
  if (each.length <= 3) return `of ${each.join(', ') || 'nothing'}`;
  const elements = views.reduce((total, { size }) => total + size, 0);
  return `of ${each.length} tensors with ${elements} elements (layout ${shortHash([each.join()])})`;
}

/** Moves one bucket's tensors to and from a flat temporary. */
export class Packer {
  readonly #list: Owned<ListId>;
  readonly #hasGaps: boolean;

  constructor(
    readonly op: string,
    readonly place: Place,
    views: readonly View[],
    readonly bucket: Bucket,
    owner: Resources,
    skipFlagOf?: (index: number) => View,
  ) {
    const entries = bucket.members.map(({ index, offset }) => ({
      tensor: views[index],
      skipIf: skipFlagOf?.(index),
      flatOffset: offset,
    }));
    this.#list = owner.add(createList(op, place, entries));
    this.#hasGaps = entries.reduce((total, { tensor }) => total + tensor.size, 0) < bucket.size;
  }

  /** Packs the tensors and calls `use`. The caller disposes the result's storage. */
  pack(dtype: DType, use: (flat: View) => void): View {
    const flat = allocateView(this.op, this.place, [this.bucket.size], dtype);
    try {
      if (this.#hasGaps) fill(this.op, flat, 0);
      native.copyList(streamFor(this.op, this.place), this.#list.id, slot(flat), false, undefined);
      use(flat);
      return flat;
    } catch (error) {
      flat.storage.dispose();
      throw error;
    }
  }

  withPacked(dtype: DType, use: (flat: View) => void): void {
    this.pack(dtype, use).storage.dispose();
  }

  unpack(flat: View, skipIf: View | undefined): void {
    native.copyList(streamFor(this.op, this.place), this.#list.id, slot(flat), true, optionalSlot(skipIf));
  }
}

/** Runs `exchange` on a bucket as `wire`, in place. A tensor that has the bucket and that dtype to itself is not packed. */
export function inPlaceCollective(
  communicator: Communicator,
  views: readonly View[],
  bucket: Bucket,
  wire: DType,
  makePacker: () => Packer,
  exchange: (flat: View) => void,
): () => void {
  const first = views[bucket.members[0].index];
  if (bucket.members.length === 1 && first.dtype === wire)
    return exchange.bind(undefined, segment(first, 0, [bucket.size]));
  const packer = makePacker();
  return () => {
    packer.withPacked(wire, (flat) => {
      exchange(flat);
      packer.unpack(flat, communicator.failed);
    });
  };
}

/** Prepares an in-place collective over dense views, which the returned function runs. */
export function fuse(
  op: string,
  communicator: Communicator,
  kind: 'allReduce' | 'broadcast',
  views: readonly View[],
  options: CollectiveOptions,
  owner: Resources,
): () => void {
  const description = `${kind === 'broadcast' ? `from rank ${options.root ?? 0}` : `(${options.reduction ?? 'sum'})`} ${describeList(views, describeMemory)}`;
  const wireOf = (index: number) =>
    options.reduction ? reducedAs(views[index].dtype, options.reduction) : views[index].dtype;
  const exchange = (flat: View) => {
    communicator.run(op, kind, flat, flat, options);
  };
  const steps = partition(communicator.group ? views : [], wireOf).map((bucket) => {
    const makePacker = () => new Packer(op, communicator.place, views, bucket, owner);
    return inPlaceCollective(communicator, views, bucket, wireOf(bucket.members[0].index), makePacker, exchange);
  });
  return () => {
    communicator.together(op, description, () => {
      for (const step of steps) step();
    });
  };
}
