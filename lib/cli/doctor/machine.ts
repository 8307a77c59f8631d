// The checks that need the addon. Importing this file throws where the addon does not load.
import { addonPath } from '../../runtime/addon.js';
import { cudaInfo, defaultDevice, devices, expectsGpu, formatCudaVersion, gpuProblem } from '../../runtime/device.js';
import { messageOf } from '../../runtime/errors.js';
import { LIBRARIES, type NvidiaLibrary } from '../libraries.js';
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

function library({ name, neededBy, version }: NvidiaLibrary): Finding {
  try {
    return { name, status: 'ok', detail: version() };
  } catch (error) {
    return { name, status: 'absent', detail: `not loaded; it is only for ${neededBy}`, remedy: messageOf(error) };
  }
}

function libraries(): Finding[] {
  return cudaInfo().runtimeVersion === 0 ? [] : LIBRARIES.map(library);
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
