import type { GroupId } from '../../binding.js';
import { type Derivative, launch } from '../ops/gateway.js';
import { mul } from '../ops/general/index.js';
import { resultOf } from '../ops/launch.js';
import { Operands } from '../ops/operands.js';
import { native } from '../runtime/addon.js';
import { expectArray, expectChoice, expectNumber, expectOptions, INTEGER, integersIn } from '../runtime/arguments.js';
import { refuseInCapture, WOULD_WAIT } from '../runtime/capture.js';
import { type Device, type Place, placeOf } from '../runtime/device.js';
import { invalid, unexpected } from '../runtime/errors.js';
import { variable, worldSizeVariable } from '../runtime/launcher.js';
import { Owned } from '../runtime/owned.js';
import { Stream, streamFor } from '../runtime/stream.js';
import { makeReadOnly, strict, strictClass } from '../runtime/strict.js';
import { copy } from '../tensor/copy.js';
import { type DType, DTYPES, NUMBERS } from '../tensor/dtype.js';
import { findOverlap, overlaps } from '../tensor/overlap.js';
import { expectWithinLimits } from '../tensor/shape.js';
import type { Tensor } from '../tensor/tensor.js';
import type { View } from '../tensor/view.js';
import { describeList, fuse, reducedAs } from './buckets.js';
import { answerTo, newAdmission } from './challenge.js';
import { type CollectiveOptions, Communicator, REDUCE_OPS, type ReduceOp } from './communicator.js';
import { GROUP_OPTIONS, planRendezvous, type ProcessGroupOptions, type Rendezvous } from './rendezvous.js';

const REDUCIBLE = NUMBERS.filter((dtype) => dtype !== 'int16');

function createGroup(
  place: Place,
  { rank, worldSize, address, port, token, timeoutMs }: Rendezvous,
): Owned<GroupId> | undefined {
  if (worldSize === 1) return undefined;
  const { challenge, answers } = rank === 0 ? newAdmission(token, worldSize) : {};
  return new Owned(native.createGroup(place.index, rank, worldSize, address, port, timeoutMs, challenge, answers));
}

/** Whether two of the views may have elements in common. */
function anyAlias(views: readonly View[]): boolean {
  const storages = new Set(views.map(({ storage }) => storage));
  if (storages.size === views.length && !views.some(({ storage }) => storage.foreign)) return false;
  return findOverlap(views, views.length) !== undefined;
}

/**
 * Processes that run collectives together. Every rank must make the same calls in the same order. A call waits until
 * all ranks have made it, checks that they agree, and is then queued on the current stream like any other op.
 */
export class ProcessGroup implements AsyncDisposable {
  readonly rank: number;
  readonly worldSize: number;
  readonly device: Device;
  /** The group's own stream: under `withStream` collectives overlap with compute. */
  readonly stream: Stream;
  /** @internal */
  readonly communicator: Communicator;
  readonly #rendezvous: Rendezvous;
  #closing: Promise<void> | undefined;
  #splits = Promise.resolve();

  private constructor(place: Place, rendezvous: Rendezvous, group: Owned<GroupId> | undefined) {
    if (typeof rendezvous !== 'object') throw invalid('ProcessGroup', 'groups are made by initProcessGroup()');
    this.rank = rendezvous.rank;
    this.worldSize = rendezvous.worldSize;
    this.device = place.name;
    this.#rendezvous = rendezvous;
    this.communicator = new Communicator(place, this.rank, this.worldSize, group);
    this.stream = this.communicator.stream = new Stream(place.name);
    makeReadOnly('ProcessGroup', this as ProcessGroup, ['rank', 'worldSize', 'device', 'stream']);
  }

  /** @internal */
  static async connect(
    place: Place,
    rendezvous: Rendezvous,
    group = createGroup(place, rendezvous),
  ): Promise<ProcessGroup> {
    try {
      if (group) {
        const { token, rank, ncclPath } = rendezvous;
        const [challenge] = await native.fetchChallenge(group.id);
        await native.connectGroup(group.id, answerTo(Buffer.from(challenge, 'hex'), token, rank), ncclPath);
      }
      return new ProcessGroup(place, rendezvous, group);
    } catch (error) {
      group?.dispose();
      throw error;
    }
  }

  #operands(op: string): Operands {
    this.communicator.expectOpen(op);
    return new Operands(op, this.communicator.place);
  }

  /** [d0, ...] becomes [worldSize * d0, ...] in rank order; a scalar becomes [worldSize]. Any dtype. The gradient of `x` is summed over every rank's loss. */
  allGather(x: Tensor, options?: { out?: Tensor }): Tensor {
    const op = 'allGather';
    const operands = this.#operands(op);
    const input = operands.tensor('x', x);
    const { out } = expectOptions(op, options, ['out']);
    const shape = expectWithinLimits(op, "the result's shape", [
      this.worldSize * (input.shape.at(0) ?? 1),
      ...input.shape.slice(1),
    ]);
    const given = operands.optionalWritten('out', out, [input.dtype], shape);
    return launch(
      operands,
      (call) => {
        const send = given && overlaps(given, input) ? call.copyOf(input) : call.input(input);
        const receive = call.output(given) ?? call.allocate(shape, input.dtype);
        this.communicator.together(op, describeList([input]), () => {
          this.communicator.run(op, op, send, receive);
        });
        return resultOf(out, receive);
      },
      (node, result) => {
        const gradient = node.gradientOf(input);
        node.derive(result, (upstream) => gradient?.add(this.reduceScatter(upstream.total()).reshape(input.shape)));
      },
    );
  }

  /** [worldSize * d0, ...] is reduced across ranks ('sum' unless told), and each gets its [d0, ...]. Sums and means have a gradient. */
  reduceScatter(x: Tensor, options?: { op?: ReduceOp; out?: Tensor }): Tensor {
    const op = 'reduceScatter';
    const operands = this.#operands(op);
    const input = operands.tensor('x', x, REDUCIBLE);
    const chosen = expectOptions(op, options, ['op', 'out']);
    const reduction = expectChoice(op, 'op', chosen.op, REDUCE_OPS, 'sum');
    if (input.shape[0] % this.worldSize !== 0)
      throw unexpected(op, 'the shape of x', `[a multiple of ${this.worldSize}, ...]`, input.shape);
    const shape = input.shape.with(0, input.shape[0] / this.worldSize);
    const given = operands.optionalWritten('out', chosen.out, [input.dtype], shape);
    const derivative: Derivative<Tensor> = (node, result) => {
      const gradient = node.gradientOf(input);
      node.derive(result, (upstream) => {
        const share = reduction === 'mean' ? mul(upstream.total(), 1 / this.worldSize) : upstream.total();
        gradient?.add(this.allGather(share));
      });
    };
    return launch(
      operands,
      (call) => {
        const dtype = reducedAs(input.dtype, reduction);
        const send = dtype === input.dtype ? call.input(input) : call.copyOf(input, undefined, dtype);
        const result = given ?? call.allocate(shape, input.dtype);
        const receive = call.output(result, { dtype });
        this.communicator.together(op, `(${reduction}) ${describeList([input])}`, () => {
          this.communicator.run(op, op, send, receive, { reduction });
        });
        return resultOf(chosen.out, result);
      },
      reduction === 'sum' || reduction === 'mean' ? derivative : undefined,
    );
  }

  #inPlace(
    op: 'allReduce' | 'broadcast',
    x: Tensor | readonly Tensor[],
    dtypes: readonly DType[],
    options: CollectiveOptions,
  ): void {
    const operands = this.#operands(op);
    // A tensor that is listed twice is still reduced once.
    const views = Array.isArray(x)
      ? [...new Set(expectArray<Tensor>(op, 'x', x).map((tensor, i) => operands.written(`x[${i}]`, tensor, dtypes)))]
      : [operands.written('x', x, dtypes)];
    const aliased = views.length > 1 && anyAlias(views);
    const ordersValues = options.reduction === 'min' || options.reduction === 'max';
    if (aliased && ordersValues && views.some(({ flags }) => flags !== views[0].flags))
      throw invalid(
        op,
        `expected x to have no negated view when its tensors share memory and op is '${options.reduction}', got one`,
      );
    launch(operands, (call) => {
      // Aliases are all read before any is written, so that an element that two of them share is reduced once too.
      const plain = views.map((view) => (aliased ? call.copyOf(view) : call.output(view, { preserve: true })));
      fuse(op, this.communicator, op, plain, options, call)();
      if (aliased) for (const [i, view] of views.entries()) copy(op, view, plain[i]);
    });
  }

  /** In place; 'sum' unless told. A list goes in a few fused calls. */
  allReduce(x: Tensor | readonly Tensor[], options?: { op?: ReduceOp }): void {
    const { op } = expectOptions('allReduce', options, ['op']);
    this.#inPlace('allReduce', x, REDUCIBLE, { reduction: expectChoice('allReduce', 'op', op, REDUCE_OPS, 'sum') });
  }

  /** In place, from rank 0 unless told. Any dtype. */
  broadcast(x: Tensor | readonly Tensor[], options?: { root?: number }): void {
    const { root } = expectOptions('broadcast', options, ['root']);
    this.#inPlace('broadcast', x, DTYPES, {
      root: expectNumber('broadcast', 'root', root, integersIn(0, this.worldSize - 1), 0),
    });
  }

  /** Resolves when every rank has called it and finished the work on its current stream. */
  barrier(): Promise<void> {
    const op = 'barrier';
    refuseInCapture(op, WOULD_WAIT);
    this.communicator.expectOpen(op);
    const { group, place } = this.communicator;
    const stream = streamFor(op, place);
    if (!group) return native.synchronizeStream(stream);
    return native.meet(stream, group.id, native.takeTurn(group.id), op, '', true).then(() => undefined);
  }

  /** Ranks that pass the same colour form a new group, in their present order. Every rank calls it. */
  async split(color: number): Promise<ProcessGroup> {
    const op = 'split';
    const own = String(expectNumber(op, 'color', color, INTEGER));
    refuseInCapture(op, WOULD_WAIT);
    this.communicator.expectOpen(op);
    const { group, place } = this.communicator;
    if (!group) return ProcessGroup.connect(place, this.#rendezvous);

    // Both rounds take their turns now, since what follows an await comes in another order on each rank.
    const [first, second] = [native.takeTurn(group.id), native.takeTurn(group.id)];
    const meet = (turn: number, note: string) => {
      this.communicator.expectOpen(op);
      return native.meet(streamFor(op, place), group.id, turn, op, note, false);
    };
    // Groups start one at a time, in the same order on every rank.
    const formed = Promise.all([meet(first, own), this.#splits]).then(([colors]) => {
      const members = colors.flatMap((other, rank) => (other === own ? [rank] : []));
      return this.#formWith(members, group, (endpoint) => meet(second, endpoint));
    });
    this.#splits = Promise.allSettled([formed]).then(() => undefined);
    return formed;
  }

  /** The new group's first rank hosts it, at the address by which it reaches this one. */
  async #formWith(
    members: number[],
    parent: Owned<GroupId>,
    share: (endpoint: string) => Promise<string[]>,
  ): Promise<ProcessGroup> {
    const { place } = this.communicator;
    this.communicator.expectOpen('split');
    const address = native.groupEndpoint(parent.id).localAddress;
    const plan = { ...this.#rendezvous, rank: members.indexOf(this.rank), worldSize: members.length, address, port: 0 };
    let hosted: Owned<GroupId> | undefined;
    let endpoints: string[];
    try {
      if (plan.rank === 0) hosted = createGroup(place, plan);
      endpoints = await share(`${address} ${hosted ? native.groupEndpoint(hosted.id).port : 0}`);
    } catch (error) {
      hosted?.dispose();
      this.communicator.dropOut('split', error);
      throw error;
    }
    const [host, port] = endpoints[members[0]].split(' ');
    return ProcessGroup.connect(place, { ...plan, address: host, port: Number(port) }, hosted);
  }

  /** Lets queued collectives finish, then leaves the group. Graphs that use it can no longer be replayed. */
  close(): Promise<void> {
    refuseInCapture('close', WOULD_WAIT);
    return (this.#closing ??= this.#leave());
  }

  async #leave(): Promise<void> {
    const { group } = this.communicator;
    this.communicator.dispose();
    this.stream.dispose();
    try {
      if (group) await native.closeGroup(group.id);
    } finally {
      group?.dispose();
    }
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}

strictClass(ProcessGroup, { internal: ['connect'], sealed: {} });

let defaultGroup: ProcessGroup | undefined;

/**
 * Joins the other ranks. Options default to what the launcher says; with no launcher, it is a world of one. The first
 * open group is the default for layers and optimizers.
 */
export const initProcessGroup = strict(async function initProcessGroup(
  options?: ProcessGroupOptions,
): Promise<ProcessGroup> {
  const op = 'initProcessGroup';
  refuseInCapture(op, WOULD_WAIT);
  const chosen = expectOptions(op, options, GROUP_OPTIONS);
  const place = placeOf(op, chosen.device);
  const group = await ProcessGroup.connect(place, await planRendezvous(chosen));
  if (!defaultGroup || defaultGroup.communicator.closed) defaultGroup = group;
  return group;
});

export interface GroupOption {
  /**
   * The ranks to work with, or null for this rank alone. In a job of several ranks with no group open, leaving it out
   * throws.
   * @defaultValue the first open group
   */
  group?: ProcessGroup | null;
}

/** @internal The device of the group that the option names, and its communicator if there is anyone to talk to. */
export function resolveGroup(op: string, option: unknown): { place?: Place; communicator?: Communicator } {
  if (option === null) return {};
  const group = option ?? (defaultGroup?.communicator.closed ? undefined : defaultGroup);
  if (group === undefined) {
    const name = worldSizeVariable();
    if (!(Number(variable(name)) > 1)) return {};
    throw invalid(
      op,
      `${name} is above 1 but no process group is open; await initProcessGroup() first, or pass group: null`,
    );
  }
  if (!(group instanceof ProcessGroup)) throw unexpected(op, 'group', 'a ProcessGroup or null', group);
  group.communicator.expectOpen(op);
  return { place: group.communicator.place, communicator: group.worldSize > 1 ? group.communicator : undefined };
}
