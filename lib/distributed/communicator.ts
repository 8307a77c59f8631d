// Collectives over plain views: what ProcessGroup, SyncBatchNorm and the optimizers are built on.
import type { GroupId } from '../../binding.js';
import { native } from '../runtime/addon.js';
import { Capture } from '../runtime/capture.js';
import type { Place } from '../runtime/device.js';
import { codesOf } from '../runtime/enums.js';
import { messageOf, WarpstepError } from '../runtime/errors.js';
import type { Owned } from '../runtime/owned.js';
import { type Stream, streamFor } from '../runtime/stream.js';
import { copy, fill } from '../tensor/copy.js';
import { segment, allocateView, slot, type View } from '../tensor/view.js';

const KINDS = codesOf('CollectiveKind', ['allGather', 'allReduce', 'reduceScatter', 'broadcast']);
export const REDUCE_OPS = ['sum', 'mean', 'min', 'max'] as const;
export type ReduceOp = (typeof REDUCE_OPS)[number];
const REDUCTIONS = codesOf('Reduction', REDUCE_OPS);

export interface CollectiveOptions {
  reduction?: ReduceOp;
  root?: number;
  /** The flag to set if the group fails, if not its own. */
  failed?: View;
}

/** Work that is queued behind whichever call the ranks next agree on, if all their notes allow it. */
export interface Rider {
  offer(): string;
  accept(notes: readonly string[]): void;
}

export class Communicator {
  /** Set on the device when a collective did not finish, so that work queued behind it can leave state alone. */
  readonly failed: View;
  /** The group's own, for collectives that overlap with compute. */
  stream: Stream | undefined;
  rider: Rider | undefined;
  #closed = false;

  constructor(
    readonly place: Place,
    readonly rank = 0,
    readonly worldSize = 1,
    /** Absent in a world of one. */
    readonly group?: Owned<GroupId>,
  ) {
    this.failed = allocateView('initProcessGroup', place, [], 'int32');
    fill('initProcessGroup', this.failed, 0);
  }

  get closed(): boolean {
    return this.#closed;
  }

  expectOpen(op: string): void {
    if (this.#closed) throw new WarpstepError('ERR_DISPOSED', `${op}: the process group has been closed`);
  }

  /** Waits until every rank has come to the same call. `body` then queues its collectives, the same on all ranks. */
  together(op: string, what: string, body: (notes: readonly string[]) => void): void {
    this.expectOpen(op);
    const description = `${op} ${what}${Capture.active ? ' in a capture' : ''}`;
    const notes = this.group ? native.agree(this.group.id, description, this.rider?.offer() ?? '') : [];
    try {
      body(notes);
      this.rider?.accept(notes);
    } catch (error) {
      this.dropOut(op, error);
      throw error;
    }
  }

  /** Fails the group. The other ranks have gone ahead, so every later collective would pair with the wrong one. */
  dropOut(op: string, cause: unknown): void {
    if (!this.group || this.group.released) return;
    native.failGroup(this.group.id, `rank ${this.rank} dropped out of ${op}: ${messageOf(cause)}`);
  }

  run(
    op: string,
    kind: keyof typeof KINDS,
    send: View,
    receive: View,
    { reduction = 'sum', root = 0, failed = this.failed }: CollectiveOptions = {},
  ): void {
    const share = Math.min(send.size, receive.size);
    if (share === 0) return;
    if (!this.group) {
      copy(op, receive, segment(send, 0, receive.shape));
      return;
    }
    const stream = streamFor(op, this.place);
    native.collective(
      stream,
      this.group.id,
      KINDS[kind],
      REDUCTIONS[reduction],
      root,
      share,
      slot(send),
      slot(receive),
      slot(failed),
    );
  }

  dispose(): void {
    if (this.#closed) return;
    this.#closed = true;
    this.failed.storage.dispose();
  }
}
