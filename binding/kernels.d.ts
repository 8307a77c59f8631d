import type { DeviceIndex, Handle, StreamId } from '../binding.js';

export type KernelId = Handle<'kernel'>;
export type Extents = [x: number, y: number, z: number];

export interface KernelCalls {
  /** These two load NVRTC, or throw. They need no GPU, nor a build with CUDA. */
  nvrtcVersion(): number;
  compileKernel(source: string, name: string, capability: number): Uint8Array;
  loadKernel(device: DeviceIndex, symbol: string, name: string, image: Uint8Array): KernelId;
  /**
   * The kernel gets a pointer for each row of `views` (buffer, offset, dtype, count; buffer 0 for null), and then a
   * number from the start of each 8 bytes of `numbers`.
   */
  launchKernel(
    stream: StreamId,
    kernel: KernelId,
    ...rest: [...blocks: Extents, ...threads: Extents, sharedBytes: number, views: Float64Array, numbers: Uint8Array]
  ): void;
}
