// The package managers that setup can drive. Each uses the user's own settings, such as mirrors and proxies.
import { spawnSync } from 'node:child_process';
import type { CudaMajor, NvidiaLibrary } from '../libraries.js';

export interface CudaVersion {
  major: CudaMajor;
  minor: number;
}

export interface Manager {
  name: string;
  /** The program, and the arguments that every use of it starts with. */
  command: [string, ...string[]];
  /** The arguments that install the libraries into a new folder. */
  install(folder: string, libraries: readonly NvidiaLibrary[], cuda: CudaVersion): string[];
}

const condaLike = (name: string): Manager => ({
  name,
  command: [name],
  install: (folder, libraries, { major, minor }) => [
    ...['create', '--yes', '--prefix', folder, '--override-channels', '--channel', 'conda-forge'],
    ...libraries.map(({ conda }) => conda),
    `cuda-version>=${major},<${major}.${minor + 1}`,
  ],
});

const pip: Manager = {
  name: 'pip',
  command: ['python3', '-m', 'pip'],
  install: (folder, libraries, { major }) => [
    ...['install', '--target', folder, '--only-binary', ':all:', '--no-user', '--no-input'],
    '--disable-pip-version-check',
    ...libraries.map((library) => library.pip[major]),
  ],
};

/** In the order of preference. */
export const MANAGERS = [...['micromamba', 'mamba', 'conda'].map(condaLike), pip];

export function isPresent({ command: [program, ...args] }: Manager): boolean {
  // Python would import a pip.py from the working folder.
  return spawnSync(program, [...args, '--version'], { stdio: 'ignore', cwd: '/' }).status === 0;
}
