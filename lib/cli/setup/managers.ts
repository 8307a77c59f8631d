// The package managers that setup can drive. Each uses the user's own settings, such as mirrors and proxies.
import { spawnSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { basename } from 'node:path';
import type { CudaMajor, NvidiaLibrary } from '../libraries.js';

export interface CudaVersion {
  major: CudaMajor;
  minor: number;
}

export interface Manager {
  name: string;
  /** The program, and the arguments that every use of it starts with. */
  command: [string, ...string[]];
  /** The packages to ask for. Each list goes into a folder of its own. */
  packages(libraries: readonly NvidiaLibrary[], cuda: CudaVersion): string[][];
  /** The arguments, before the packages, that install into a new folder. */
  installInto(folder: string): string[];
}

/** Node has loaded the system's libstdc++, and a library cannot bring a newer one into the process. */
function hasRuntimeOfGcc14(): boolean {
  const { sharedObjects } = process.report.getReport() as { sharedObjects: string[] };
  const runtime = sharedObjects.find((path) => basename(path).startsWith('libstdc++.so'));
  return runtime === undefined || readFileSync(runtime).includes('CXXABI_1.3.15');
}

const condaLike = (name: string): Manager => ({
  name,
  command: [name],
  packages(libraries, { major, minor }) {
    const older = hasRuntimeOfGcc14() ? [] : libraries.filter((library) => library.condaBeforeGcc14);
    const current = libraries.filter((library) => !older.includes(library)).map(({ conda }) => conda);
    return [
      ...(current.length > 0 ? [[...current, `cuda-version>=${major},<${major}.${minor + 1}`]] : []),
      ...older.map((library) => library.condaBeforeGcc14 ?? []),
    ];
  },
  installInto: (folder) => ['create', '--yes', '--prefix', folder, '--override-channels', '--channel', 'conda-forge'],
});

const PIP_FLAGS = ['--only-binary', ':all:', '--no-user', '--no-input', '--disable-pip-version-check'];

const pip: Manager = {
  name: 'pip',
  command: ['python3', '-m', 'pip'],
  packages: (libraries, { major }) => [libraries.map((library) => library.pip[major])],
  installInto: (folder) => ['install', '--target', folder, ...PIP_FLAGS],
};

/** In the order of preference. */
export const MANAGERS = [...['micromamba', 'mamba', 'conda'].map(condaLike), pip];

export function isPresent({ command: [program, ...args] }: Manager): boolean {
  // Python would import a pip.py from the working folder.
  return spawnSync(program, [...args, '--version'], { stdio: 'ignore', cwd: '/' }).status === 0;
}
