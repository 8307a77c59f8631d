// The whole contract between TypeScript and the addon. Arguments are read in order by native/binding, which checks
// only that no call can touch memory outside a live buffer. Errors come from the factory given to setErrorFactory.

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

export interface CudaInfo {
  /** 1000 × major + 10 × minor; 0 without a driver. */
  driverVersion: number;
  /** 0 in a build without CUDA. */
  runtimeVersion: number;
  /** Why the driver lists no GPU, unless there simply is none. */
  failure?: string;
  gpus: { name: string; capability: number; memoryBytes: number }[];
}

export type FocalArguments = [
  stream: StreamId,
  rows: number,
  classes: number,
  logits: Slot,
  labels: Slot,
  weightCount: number,
  weight: OptionalSlot,
  gamma: number,
  alpha: number,
  reduced: boolean,
  normalizer: Slot,
  loss: Slot,
  grad: OptionalSlot,
  gradScale: Slot,
  upstream: OptionalSlot,
];
export type ChannelArguments = [stream: StreamId, outer: number, channels: number, inner: number];
/** A negative momentum averages cumulatively over `batches`. */
export type NormalizerArguments = [
  weight: OptionalSlot,
  bias: OptionalSlot,
  runningMean: OptionalSlot,
  runningVar: OptionalSlot,
  batches: OptionalSlot,
  eps: number,
  momentum: number,
  statistics: Slot,
];

export interface Binding {
  readonly slots: Float64Array;
  setErrorFactory(factory: (code: string, message: string) => Error): void;
  release(handle: Handle): void;
  /** The same, for what the garbage collector found. */
  releaseCollected(handle: Handle): void;

  // Devices
  cudaInfo(): CudaInfo;
  /** These two load their library, or throw. They return 0 in a build without CUDA. */
  blasVersion(): number;
  ncclVersion(path: string): number;
  memoryStats(device: DeviceIndex): {
    allocatedBytes: number;
    peakBytes: number;
    scratchBytes: number;
    reservedBytes: number;
  };
  resetPeakMemory(device: DeviceIndex): void;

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
  addLane(graph: GraphId): StreamId;
  finishGraph(graph: GraphId): void;
  replayGraph(stream: StreamId, graph: GraphId): void;

  // Memory
  allocate(stream: StreamId, bytes: number): BufferId;
  allocatePinned(gpu: DeviceIndex, bytes: number): BufferId;
  /** -1 for anything but GPU memory. */
  deviceOfPointer(address: bigint): DeviceIndex;
  wrapPointer(device: DeviceIndex, address: bigint, bytes: number, owner: object): BufferId;
  addressOf(stream: StreamId, count: number, view: Slot): bigint;
  upload(stream: StreamId, count: number, destination: Slot, data: ArrayBufferView): void;
  download(this: void, stream: StreamId, count: number, source: Slot): Promise<ArrayBuffer>;
  downloadSync(this: void, stream: StreamId, count: number, source: Slot): ArrayBuffer;
  transfer(to: StreamId, from: StreamId, count: number, destination: Slot, source: Slot): void;

  // Files, written in the order of a CPU stream
  wrapFile(descriptor: number): FileId;
  writeFile(stream: StreamId, file: FileId, position: number, count: number, source: Slot): void;
  /** The errno of the first write that failed, or 0. */
  fileError(file: FileId): number;

  // Copy and glue. Strided views must not be empty.
  copy(stream: StreamId, destination: Slot, source: Slot): void;
  fill(stream: StreamId, destination: Slot, value: number): void;
  randn(stream: StreamId, count: number, out: Slot, seed: bigint, deviation: number): void;
  elementwise(stream: StreamId, kind: number, out: Slot, a: Slot, b: OptionalSlot, scalar: Slot): void;
  sum(stream: StreamId, outer: number, length: number, inner: number, x: Slot, out: Slot, accumulate: boolean): void;
  softmax(stream: StreamId, rows: number, length: number, x: Slot, out: Slot): void;
  argmax(stream: StreamId, rows: number, length: number, x: Slot, out: Slot): void;
  indexSelect(
    stream: StreamId,
    rows: number,
    rowLength: number,
    count: number,
    x: Slot,
    indices: Slot,
    out: Slot,
  ): void;
  matmul(
    stream: StreamId,
    m: number,
    n: number,
    k: number,
    a: Slot,
    aTransposed: boolean,
    b: Slot,
    bTransposed: boolean,
    out: Slot,
    accumulate: boolean,
  ): void;

  // Focal loss
  sigmoidFocalLoss(...problem: FocalArguments): void;
  softmaxFocalLoss(...problem: [...FocalArguments, givenProbabilities: boolean]): void;
  countPositives(stream: StreamId, count: number, classes: number, labels: Slot, out: Slot): void;

  // Batch norm. The tables are laid out in native/math/batch_norm.h.
  batchNormForwardAlone(...all: [...ChannelArguments, x: Slot, out: Slot, relu: boolean, ...NormalizerArguments]): void;
  batchNormBackwardAlone(
    ...all: [
      ...ChannelArguments,
      dy: Slot,
      x: Slot,
      relu: boolean,
      statistics: Slot,
      corrections: Slot,
      dx: Slot,
      weightGrad: OptionalSlot,
      biasGrad: OptionalSlot,
      accumulate: boolean,
    ]
  ): void;
  batchNormMoments(...all: [...ChannelArguments, x: Slot, moments: Slot]): void;
  batchNormAverage(...all: [...ChannelArguments, x: Slot, centre: OptionalSlot, out: Slot]): void;
  batchNormTrainTogether(
    ...all: [...ChannelArguments, ranks: number, gathered: Slot, abandonIf: Slot, ...NormalizerArguments]
  ): void;
  batchNormEvaluate(...all: [...ChannelArguments, ...NormalizerArguments]): void;
  batchNormTrainOnGiven(
    ...all: [
      ...ChannelArguments,
      groupSize: number,
      mean: Slot,
      variance: Slot,
      deviation: Slot,
      ...NormalizerArguments,
    ]
  ): void;
  batchNormCorrectByGiven(
    ...all: [
      ...ChannelArguments,
      weight: OptionalSlot,
      weightGrad: Slot,
      biasGrad: Slot,
      deviation: Slot,
      statistics: Slot,
      corrections: Slot,
    ]
  ): void;
  batchNormOutput(
    ...all: [
      ...ChannelArguments,
      x: Slot,
      statistics: Slot,
      affine: boolean,
      relu: boolean,
      out: Slot,
      batches: OptionalSlot,
    ]
  ): void;
  batchNormGradientSums(
    ...all: [
      ...ChannelArguments,
      dy: Slot,
      x: Slot,
      relu: boolean,
      weightGrad: OptionalSlot,
      biasGrad: OptionalSlot,
      accumulate: boolean,
      statistics?: Slot,
      corrections?: Slot,
    ]
  ): void;
  batchNormInputGradient(
    ...all: [...ChannelArguments, dy: Slot, x: Slot, relu: boolean, statistics: Slot, corrections: Slot, dx: Slot]
  ): void;

  // Lists of tensors. In `rows` a tensor is three numbers: buffer (0 if left out), offset and dtype.
  /** A row is: size, tensor, partner, offset in the flat array. */
  createList(stream: StreamId, rows: Float64Array): ListId;
  /** Copies between each tensor and its place in `flat`, or without that its partner. */
  copyList(stream: StreamId, list: ListId, flat: OptionalSlot, intoTensors: boolean, skipIf: OptionalSlot): void;
  zeroList(stream: StreamId, list: ListId): void;
  checkFinite(stream: StreamId, list: ListId, stride: number, flag: Slot, clear: boolean): void;

  // Adam. The records are laid out in native/math/adam_control.h.
  /** A row is: size, value, grad, m, v, master, copy, parameter group. */
  createAdamTable(stream: StreamId, rows: Float64Array): AdamTableId;
  adamMeasure(stream: StreamId, table: AdamTableId, lossScale: Slot, sumOfSquares: Slot): void;
  adamOptimizerStep(
    stream: StreamId,
    table: AdamTableId,
    variant: number,
    biasCorrection: boolean,
    groupCount: number,
    groups: Slot,
    counters: Slot,
    lossScale: Slot,
    maxGradNorm: number,
    growthInterval: number,
    skipNonFinite: boolean,
    publishesE5M2: boolean,
    flags: Slot,
    abandonIf: OptionalSlot,
    sumOfSquares: OptionalSlot,
  ): void;
  adamSingleStep(
    stream: StreamId,
    table: AdamTableId,
    action: number,
    variant: number,
    biasCorrection: boolean,
    beta1: number,
    beta2: number,
    eps: number,
    weightDecay: number,
    lr: Slot,
    step: Slot,
    gradScale: Slot,
    flag: OptionalSlot,
  ): void;

  // Process groups
  /** `key` is 32 bytes. Rank 0 listens at once, on any free port if given 0. */
  createGroup(
    device: DeviceIndex,
    rank: number,
    worldSize: number,
    address: string,
    port: number,
    key: Uint8Array,
    timeoutMs: number,
  ): GroupId;
  /** The port of the group's rendezvous, and the address at which this rank reaches it from. */
  groupEndpoint(group: GroupId): { port: number; localAddress: string };
  connectGroup(group: GroupId, ncclPath: string): Promise<void>;
  /** Waits until every rank has come with the same description. */
  agree(group: GroupId, description: string): void;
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
