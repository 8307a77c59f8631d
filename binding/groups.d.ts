import type { DeviceIndex, GroupId, Slot, StreamId } from '../binding.js';

export interface GroupCalls {
  /**
   * Rank 0 listens at once, on any free port if given 0. It alone gives a challenge of 32 bytes, and the answers that
   * admit the ranks, 32 bytes for each.
   */
  createGroup(
    device: DeviceIndex,
    rank: number,
    worldSize: number,
    address: string,
    port: number,
    timeoutMs: number,
    challenge?: Uint8Array,
    answers?: Uint8Array,
  ): GroupId;
  /** The port of the group's rendezvous, and the address from which this rank reaches it. */
  groupEndpoint(group: GroupId): { port: number; localAddress: string };
  /** Waits for rank 0 to listen, and gives its challenge in hexadecimal. */
  fetchChallenge(group: GroupId): Promise<[string]>;
  connectGroup(group: GroupId, answer: Uint8Array, ncclPath: string): Promise<void>;
  /** Waits until every rank has come with the same description, and gives every rank's note. */
  agree(group: GroupId, description: string, note: string): string[];
  /** Ranks' calls are matched by the order in which they take their turns. `agree` takes its own. */
  takeTurn(group: GroupId): number;
  /** Agrees off the JavaScript thread, after the stream's queued work, and gives every rank's note. */
  meet(
    stream: StreamId,
    group: GroupId,
    turn: number,
    description: string,
    note: string,
    throwsLateError: boolean,
  ): Promise<string[]>;
  /** Every rank gets ERR_PEER_LOST with this message, unless the group has failed already. */
  failGroup(group: GroupId, message: string): void;
  /** `count` is one rank's share. `failed` is set to 1 if the result is not valid. */
  collective(
    stream: StreamId,
    group: GroupId,
    kind: number,
    reduction: number,
    root: number,
    count: number,
    send: Slot,
    receive: Slot,
    failed: Slot,
  ): void;
  closeGroup(group: GroupId): Promise<void>;
}
