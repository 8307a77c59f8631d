// With binding/, the whole contract between TypeScript and the addon. Arguments are read in order by native/binding,
// which checks only that no call can touch memory outside a live buffer. Errors come from setErrorFactory's factory.
import type { BatchNormCalls } from './binding/batch-norm.js';
import type { BoxCalls } from './binding/boxes.js';
import type { DeviceCalls } from './binding/devices.js';
import type { GeneralCalls } from './binding/general.js';
import type { GroupCalls } from './binding/groups.js';
import type { ImageCalls } from './binding/images.js';
import type { KernelCalls } from './binding/kernels.js';
import type { LossCalls } from './binding/losses.js';
import type { MatmulCalls } from './binding/matmul.js';
import type { MemoryCalls } from './binding/memory.js';
import type { OptimizerCalls } from './binding/optim.js';
import type { RandomCalls } from './binding/random.js';

/** Names a native object until it is released. */
export type Handle<Kind extends string = string> = number & { readonly kind: Kind };
export type BufferId = Handle<'buffer'>;
export type StreamId = Handle<'stream'>;
export type EventId = Handle<'event'>;
export type GraphId = Handle<'graph'>;
export type ListId = Handle<'list'>;
export type AdamTableId = Handle<'adamTable'>;
export type GroupId = Handle<'group'>;
export type FileId = Handle<'file'>;

/**
 * The index of a slot in `slots`, which holds: buffer, offset in elements, dtype, flags, rank, 8 extents, 8 strides.
 * Ops that take sizes read that many contiguous elements from the offset and ignore the rest of the slot. Where a
 * scalar is expected, buffer 0 means that the offset field holds the number itself.
 */
export type Slot = number & { readonly kind: 'slot' };
export type OptionalSlot = Slot | undefined;
/** -1 for the CPU. */
export type DeviceIndex = number;

export interface Binding
  extends
    BatchNormCalls,
    BoxCalls,
    ImageCalls,
    MatmulCalls,
    RandomCalls,
    DeviceCalls,
    GeneralCalls,
    GroupCalls,
    KernelCalls,
    LossCalls,
    MemoryCalls,
    OptimizerCalls {
  readonly slots: Float64Array;
  /** Each native enum's members, in order and separated by commas. */
  readonly enums: Readonly<Record<string, string>>;
  setErrorFactory(factory: (code: string, message: string) => Error): void;
}
