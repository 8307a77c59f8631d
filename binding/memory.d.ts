import type { BufferId, DeviceIndex, EventId, GraphId, Handle, Slot, StreamId } from '../binding.js';

export interface MemoryCalls {
  release(handle: Handle): void;
  /** Holds `owner` weakly, for `releaseCollected`. */
  watchOwner(handle: Handle, owner: object, weight: number): void;
  /** Releases the handles whose owners the garbage collector has taken, and returns the sum of their weights. */
  releaseCollected(): number;

  memoryStats(device: DeviceIndex): {
    allocatedBytes: number;
    peakBytes: number;
    scratchBytes: number;
    reservedBytes: number;
  };
  resetPeakMemory(device: DeviceIndex): void;

  /** In a capture, `untouched` memory has served no earlier tensor, so it keeps what is written between replays. */
  allocate(stream: StreamId, bytes: number, untouched: boolean): BufferId;
  allocatePinned(gpu: DeviceIndex, bytes: number): BufferId;
  /** -1 for anything but GPU memory. */
  deviceOfPointer(address: bigint): DeviceIndex;
  wrapPointer(device: DeviceIndex, address: bigint, bytes: number, owner: object): BufferId;
  addressOf(stream: StreamId, count: number, view: Slot): bigint;
  upload(stream: StreamId, count: number, destination: Slot, data: ArrayBufferView): void;
  download(this: void, stream: StreamId, count: number, source: Slot): Promise<ArrayBuffer>;
  downloadSync(this: void, stream: StreamId, count: number, source: Slot): ArrayBuffer;
  /** Leaves a late error for the next read. */
  peekSync(this: void, stream: StreamId, count: number, source: Slot): ArrayBuffer;
  transfer(to: StreamId, from: StreamId, count: number, destination: Slot, source: Slot): void;

  // Streams, events and graphs
  createStream(device: DeviceIndex): StreamId;
  wrapStream(device: DeviceIndex, address: bigint): StreamId;
  streamAddress(stream: StreamId): bigint;
  recordEvent(stream: StreamId): EventId;
  waitForEvent(stream: StreamId, event: EventId): void;
  waitForStream(stream: StreamId, other: StreamId): void;
  millisecondsBetween(start: EventId, end: EventId): Promise<number>;
  synchronizeStream(stream: StreamId): Promise<void>;
  synchronizeDevice(device: DeviceIndex): Promise<void>;
  createGraph(origin: StreamId): GraphId;
  /** A stream that records into the graph until the capture ends. */
  addCaptureStream(graph: GraphId): StreamId;
  finishGraph(graph: GraphId): void;
  replayGraph(stream: StreamId, graph: GraphId): void;
}
