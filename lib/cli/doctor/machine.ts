// The checks that need the addon. Importing this file throws where the addon does not load.
import { addonPath, native } from '../../runtime/addon.js';
import { cudaInfo, defaultDevice, devices, expectsGpu, formatCudaVersion, gpuProblem } from '../../runtime/device.js';
import { messageOf } from '../../runtime/errors.js';
import type { Finding } from './finding.js';
import { selfTest } from './self-test.js';

const GIB = 2 ** 30;

function addon(): Finding {
  const { runtimeVersion } = cudaInfo();
  const backEnds = runtimeVersion === 0 ? 'CPU back end alone' : `CPU and CUDA ${formatCudaVersion(runtimeVersion)}`;
  return { name: 'addon', status: 'ok', detail: `${addonPath} (${backEnds})` };
}

function driver(): Finding {
  const { driverVersion, runtimeVersion } = cudaInfo();
  const name = 'driver';
  if (driverVersion > 0) return { name, status: 'ok', detail: `supports CUDA ${formatCudaVersion(driverVersion)}` };
  const install = `install the driver (${runtimeVersion < 13000 ? 525 : 580} or newer; in a container, pass --gpus all)`;
  const rebuild = runtimeVersion === 0 ? ', put nvcc on PATH and run `npx warpstep build --clean`' : '';
  return { name, status: 'absent', detail: 'no NVIDIA driver', remedy: `To use an NVIDIA GPU, ${install}${rebuild}.` };
}

function gpus(): Finding[] {
  const { driverVersion, gpus: found } = cudaInfo();
  if (found.length === 0) {
    if (driverVersion === 0) return [];
    return [{ name: 'GPUs', status: 'absent', detail: 'none usable', remedy: gpuProblem(0) ?? '' }];
  }
  return found.map(({ name: product, capability, memoryBytes }, index) => {
    const name = `cuda:${index}`;
    const detail = `${product}, sm_${capability}, ${(memoryBytes / GIB).toFixed(1)} GiB`;
    const remedy = gpuProblem(index);
    return remedy ? { name, status: 'absent', detail, remedy } : { name, status: 'ok', detail };
  });
}

/** The addon's error for a library that does not load says how to get it. */
function library(name: string, use: string, describe: () => string): Finding {
  try {
    return { name, status: 'ok', detail: describe() };
  } catch (error) {
    return { name, status: 'absent', detail: `not loaded; only ${use} needs it`, remedy: messageOf(error) };
  }
}

/** Both libraries count 10000 × major + 100 × minor + patch. */
function formatLibraryVersion(version: number): string {
  return `${Math.floor(version / 10000)}.${Math.floor(version / 100) % 100}.${version % 100}`;
}

function libraries(): Finding[] {
  if (cudaInfo().runtimeVersion === 0) return [];
  return [
    library('cuBLAS', 'matmul on a GPU', () => formatLibraryVersion(native.blasVersion())),
    library('NCCL', 'a process group of GPUs', () => formatLibraryVersion(native.ncclVersion(''))),
  ];
}

function preferredDevice(): Finding {
  const name = 'default device';
  try {
    return { name, status: 'ok', detail: defaultDevice() };
  } catch (error) {
    const detail = expectsGpu() ? 'the GPU cannot be used' : 'the one asked for cannot be used';
    return { name, status: 'failed', detail, remedy: messageOf(error) };
  }
}

export function examineMachine(): { devices: string[]; findings: Finding[] } {
  const usable = devices();
  return {
    devices: usable,
    findings: [addon(), driver(), ...gpus(), ...libraries(), preferredDevice(), ...usable.map(selfTest)],
  };
}
