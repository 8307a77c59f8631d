import { existsSync, readdirSync } from 'node:fs';
import type { CudaInfo } from '../../binding/devices.js';
import { native } from './addon.js';
import { unexpected, WarpstepError } from './errors.js';
import { scheduler, variable } from './launcher.js';
import { strict } from './strict.js';

/** `'cuda'` is this rank's GPU. */
export type Device = 'cpu' | 'cuda' | `cuda:${number}`;

/** One object per device, so that devices compare by identity. */
export interface Place {
  readonly name: Device;
  readonly index: number;
}

export const CPU: Place = { name: 'cpu', index: -1 };

const OLDEST_CAPABILITY = 75;
// Lists the cards even where this process may not open them.
const KERNEL_GPUS = '/proc/driver/nvidia/gpus';
const gpus: Place[] = [];
let info: CudaInfo | undefined;
let preferred: Place | undefined;

export function cudaInfo(): CudaInfo {
  return (info ??= native.cudaInfo());
}

export function formatCudaVersion(version: number): string {
  return `${Math.floor(version / 1000)}.${(version % 1000) / 10}`;
}

/** Why a GPU cannot be used and what to do about it; undefined if it can. */
export function gpuProblem(index: number): string | undefined {
  const { driverVersion, runtimeVersion, failure, gpus: found } = cudaInfo();
  if (driverVersion === 0) return 'this machine has no NVIDIA driver';
  if (runtimeVersion === 0) {
    return 'this build of warpstep has no CUDA back end; put nvcc on PATH and run `npx warpstep build`';
  }
  if (failure !== undefined) {
    const [driver, runtime] = [driverVersion, runtimeVersion].map(formatCudaVersion);
    return `${failure}; the driver supports CUDA ${driver} and warpstep was built with ${runtime}. Update or reload the driver`;
  }
  if (index >= found.length) {
    return `this process sees ${found.length} GPU(s); check CUDA_VISIBLE_DEVICES, or give \`warpstep run\` --share-gpu`;
  }
  const { name, capability } = found[index];
  return capability < OLDEST_CAPABILITY ? `${name} is sm_${capability}, and warpstep needs sm_75 or newer` : undefined;
}

export function gpuPlace(op: string, index: number, advice = ''): Place {
  const problem = index in gpus ? undefined : gpuProblem(index);
  if (problem)
    throw new WarpstepError('ERR_DEVICE_UNAVAILABLE', `${op}: cuda:${index} is unavailable: ${problem}${advice}`);
  return (gpus[index] ??= { name: `cuda:${index}`, index });
}

/** The index of this rank's GPU. */
function localRank(op: string): number {
  const name = variable('LOCAL_RANK') === undefined ? scheduler()?.localRank : 'LOCAL_RANK';
  const text = variable(name) ?? '0';
  if (!/^\d{1,4}$/.test(text)) throw unexpected(op, name ?? 'LOCAL_RANK', 'a whole number', text);
  // A scheduler may show each task only the GPUs that it was given, as srun's --gpus-per-task does.
  return name === 'LOCAL_RANK' ? Number(text) : Number(text) % Math.max(1, cudaInfo().gpus.length);
}

function parse(op: string, name: string, device: unknown): Place {
  if (device === 'cpu') return CPU;
  const match = typeof device === 'string' ? /^cuda(?::(\d{1,4}))?$/.exec(device) : null;
  if (!match) throw unexpected(op, name, "'cpu', 'cuda' or 'cuda:N'", device);
  if (device !== 'cuda') return gpuPlace(op, Number(match[1]));
  const chosen = process.env.WARPSTEP_DEVICE;
  return chosen?.startsWith('cuda:') ? parse(op, 'WARPSTEP_DEVICE', chosen) : gpuPlace(op, localRank(op));
}

/** Whether the driver has a GPU to offer, or might have if it worked. */
export function expectsGpu(): boolean {
  const { driverVersion, runtimeVersion, failure, gpus: found } = cudaInfo();
  if (driverVersion === 0) return false;
  if (found.length > 0) return true;
  // Values such as '' and -1 hide the GPUs on purpose, while one that names a device asks for it.
  const visible = process.env.CUDA_VISIBLE_DEVICES;
  if (visible !== undefined) return /^\s*(\d|GPU-|MIG-)/.test(visible);
  return (
    runtimeVersion === 0 || failure !== undefined || (existsSync(KERNEL_GPUS) && readdirSync(KERNEL_GPUS).length > 0)
  );
}

function choosePreferred(op: string): Place {
  const chosen = process.env.WARPSTEP_DEVICE;
  if (chosen) return parse(op, 'WARPSTEP_DEVICE', chosen);
  return expectsGpu() ? gpuPlace(op, localRank(op), '. To run on the CPU, set WARPSTEP_DEVICE=cpu') : CPU;
}

/** The named device, or the default one. */
export function placeOf(op: string, device: unknown): Place {
  if (device === undefined) return (preferred ??= choosePreferred(op));
  return device === preferred?.name ? preferred : parse(op, 'device', device);
}

/** The usable devices, GPUs first. */
export const devices = strict(function devices(): Device[] {
  const usable = [...cudaInfo().gpus.keys()].filter((index) => !gpuProblem(index));
  return [...usable.map((index) => `cuda:${index}` as const), 'cpu'];
});

/**
 * WARPSTEP_DEVICE, else this rank's GPU, else 'cpu' on a machine with no GPU. A GPU that is there but unusable
 * throws.
 */
export const defaultDevice = strict(function defaultDevice(): Device {
  return placeOf('defaultDevice', undefined).name;
});

/** The GPU's product name, or 'CPU'. */
export const deviceName = strict(function deviceName(device?: Device): string {
  const place = placeOf('deviceName', device);
  return place === CPU ? 'CPU' : cudaInfo().gpus[place.index].name;
});

export interface MemoryStats {
  /** Held by tensors, optimizers and graphs. */
  allocatedBytes: number;
  /** The most that `allocatedBytes` has been since the start or `resetPeakMemory`. */
  peakBytes: number;
  /** Working memory that streams keep between ops. */
  scratchBytes: number;
  /** Taken from the system, including what is kept for reuse. */
  reservedBytes: number;
}

/** This thread's use of a device's memory. */
export const memoryStats = strict(function memoryStats(device?: Device): MemoryStats {
  return native.memoryStats(placeOf('memoryStats', device).index);
});

/** Restarts `peakBytes` from what is allocated now. */
export const resetPeakMemory = strict(function resetPeakMemory(device?: Device): void {
  native.resetPeakMemory(placeOf('resetPeakMemory', device).index);
});
