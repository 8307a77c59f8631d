import type { DeviceIndex, FileId, Handle, Slot, StreamId } from '../binding.js';

export interface CudaInfo {
  /** 1000 × major + 10 × minor; 0 without a driver. */
  driverVersion: number;
  /** 0 in a build without CUDA. */
  runtimeVersion: number;
  /** Why the driver lists no GPU, unless there simply is none. */
  failure?: string;
  gpus: { name: string; capability: number; memoryBytes: number }[];
}

export interface DeviceCalls {
  cudaInfo(): CudaInfo;
  /** These load their library, or throw. They return 0 in a build without CUDA. */
  blasVersion(): number;
  ncclVersion(path: string): number;
  /** The folder that `warpstep setup` installs into; empty for a user with no home. */
  libraryCache(): string;

  /** Blocks until the device's queued work is done or the time is up, and throws the late errors found by then. */
  throwLateErrors(device: DeviceIndex, patienceMs: number): void;

  // Files, written in the order of a CPU stream
  /** The file at this path, which must end in .partial, is removed when the handle is released or its thread ends. */
  ownPartialFile(path: string): Handle<'partialFile'>;
  wrapFile(descriptor: number): FileId;
  writeFile(stream: StreamId, file: FileId, position: number, count: number, source: Slot): void;
  /** The errno of the first write that failed, or 0. */
  fileError(file: FileId): number;
}
