// NVIDIA's libraries, for the doctor and for setup. Importing this file throws where the addon does not load.
import { native } from '../runtime/addon.js';
import { formatCudaVersion } from '../runtime/device.js';

export type CudaMajor = 12 | 13;

export interface NvidiaLibrary {
  name: string;
  neededBy: string;
  /** The environment variable that chooses its file, if there is one. */
  variable?: string;
  /** Loads it, or throws an error that says how to get it. */
  version: () => string;
  /** Those that it opens by name, which must be for its own version of CUDA. */
  opens?: string[];
  conda: string;
  /** For one that conda-forge compiles itself, its last build that loads beside an older C++ runtime. */
  condaBeforeGcc14?: string[];
  pip: Record<CudaMajor, string>;
  /** Of the download, roughly. */
  megabytes: number;
}

/** cuBLAS, cuDNN and NCCL count 10000 × major + 100 × minor + patch. */
function formatVersion(version: number): string {
  return `${Math.floor(version / 10000)}.${Math.floor(version / 100) % 100}.${version % 100}`;
}

export const LIBRARIES: readonly NvidiaLibrary[] = [
  {
    name: 'cuBLAS',
    neededBy: 'matmul on a GPU',
    variable: 'WARPSTEP_CUBLAS',
    version: () => formatVersion(native.blasVersion()),
    conda: 'libcublas',
    pip: { 12: 'nvidia-cublas-cu12', 13: 'nvidia-cublas==13.*' },
    megabytes: 400,
  },
  {
    name: 'cuDNN',
    neededBy: 'conv2d on a GPU',
    variable: 'WARPSTEP_CUDNN',
    version: () => formatVersion(native.cudnnVersion()),
    opens: ['cuBLAS', 'NVRTC'],
    conda: 'libcudnn=9',
    pip: { 12: 'nvidia-cudnn-cu12==9.*', 13: 'nvidia-cudnn-cu13==9.*' },
    megabytes: 330,
  },
  {
    name: 'NVRTC',
    neededBy: 'kernel() and some of cuDNN',
    variable: 'WARPSTEP_NVRTC',
    version: () => formatCudaVersion(native.nvrtcVersion()),
    conda: 'cuda-nvrtc',
    pip: { 12: 'nvidia-cuda-nvrtc-cu12', 13: 'nvidia-cuda-nvrtc==13.*' },
    megabytes: 70,
  },
  {
    name: 'NCCL',
    neededBy: 'a process group of GPUs',
    variable: 'WARPSTEP_NCCL',
    version: () => formatVersion(native.ncclVersion('')),
    conda: 'nccl>=2.26,<3',
    condaBeforeGcc14: ['nccl=2.26', 'cuda-version=12'],
    pip: { 12: 'nvidia-nccl-cu12>=2.26,<3', 13: 'nvidia-nccl-cu13>=2.26,<3' },
    megabytes: 220,
  },
];
