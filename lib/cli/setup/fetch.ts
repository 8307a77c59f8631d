// Decides what setup fetches, and checks it afterwards. Importing this file throws where the addon does not load.
import { rmSync } from 'node:fs';
import { native } from '../../runtime/addon.js';
import { cudaInfo, formatCudaVersion } from '../../runtime/device.js';
import { messageOf, show } from '../../runtime/errors.js';
import { variable } from '../../runtime/launcher.js';
import { LIBRARIES, type NvidiaLibrary } from '../libraries.js';
import { install } from './install.js';
import { type CudaVersion, isPresent, type Manager, MANAGERS } from './managers.js';

export interface Request {
  /** Empty for all of them. */
  names: string[];
  cuda: string | undefined;
  manager: string | undefined;
  dryRun: boolean;
  quiet: boolean;
}

// Every minor version of a major one.
const ANY_MINOR = 98;

const namesOf = (items: readonly { name: string }[]) => items.map(({ name }) => name).join(', ');

const versionsOf = (libraries: readonly NvidiaLibrary[]) =>
  libraries.map(({ name, version }) => `${name} ${version()}`).join(', ');

function named<T extends { name: string }>(what: string, wanted: string, items: readonly T[]): T {
  const found = items.find(({ name }) => name.toLowerCase() === wanted.toLowerCase());
  if (!found) throw new Error(`expected ${what} to be one of ${namesOf(items)}, got ${show(wanted)}`);
  return found;
}

/** The newest CUDA to fetch for. Undefined if there is neither a driver nor a choice. */
function cudaToSuit(chosen: string | undefined): CudaVersion | undefined {
  const { driverVersion } = cudaInfo();
  if (chosen === undefined && driverVersion === 0) return undefined;
  if (chosen !== undefined && !/^1[23](\.\d)?$/.test(chosen))
    throw new Error(`expected --cuda to be a version of CUDA 12 or 13, such as 12.4, got ${show(chosen)}`);
  const [major, minor = 0] = (chosen ?? formatCudaVersion(driverVersion)).split('.').map(Number);
  if (driverVersion > 0 && driverVersion < 1000 * Math.max(major, 12)) {
    const needed = `CUDA ${Math.max(major, 12)}'s libraries need a newer one`;
    throw new Error(`the driver supports CUDA ${formatCudaVersion(driverVersion)}, and ${needed}`);
  }
  return major > 13 ? { major: 13, minor: ANY_MINOR } : { major: major === 12 ? 12 : 13, minor };
}

/** Why the library does not load, if it does not. */
function problemOf(library: NvidiaLibrary): string | undefined {
  try {
    library.version();
    return undefined;
  } catch (error) {
    return messageOf(error);
  }
}

function missingAmong(wanted: readonly NvidiaLibrary[]): NvidiaLibrary[] {
  const missing = wanted.filter((library) => problemOf(library) !== undefined);
  const chosen = missing.find((library) => variable(library.variable) !== undefined);
  if (chosen)
    throw new Error(`${chosen.variable} names a file that does not load, and no other would be tried; unset it`);
  return missing;
}

function chooseManager(wanted: Manager | undefined, missing: readonly NvidiaLibrary[]): Manager {
  const manager = (wanted ? [wanted] : MANAGERS).find(isPresent);
  if (manager) return manager;
  throw new Error(
    `fetching ${namesOf(missing)} takes a package manager, and ${wanted ? `${wanted.name} was not` : `none of ${namesOf(MANAGERS)} was`} found. ` +
      "Install micromamba, or Python's pip (python3-pip on Debian and Ubuntu), and run this again.",
  );
}

export async function fetchMissing(request: Request): Promise<void> {
  const wanted =
    request.names.length > 0 ? request.names.map((name) => named('a library', name, LIBRARIES)) : LIBRARIES;
  const wantedManager = request.manager === undefined ? undefined : named('--with', request.manager, MANAGERS);
  const cuda = cudaToSuit(request.cuda);
  const note = (text: string) => {
    if (!request.quiet) console.log(text);
  };
  if (!cuda) {
    note('This machine has no NVIDIA driver, and the CPU needs no libraries. To prepare for a GPU, pass --cuda.');
    return;
  }
  if (cudaInfo().runtimeVersion === 0)
    throw new Error('this build has no CUDA back end; put nvcc on PATH and run `npx warpstep build --clean` first');
  const missing = missingAmong(wanted);
  if (missing.length === 0) {
    note(`Nothing is missing: ${versionsOf(wanted)}.`);
    return;
  }

  const cache = native.libraryCache();
  if (cache === '') throw new Error('there is no folder for the libraries; set HOME or XDG_CACHE_HOME');
  const manager = chooseManager(wantedManager, missing);
  const fetched = LIBRARIES.filter((library) =>
    missing.some((other) => other === library || other.opens?.includes(library.name)),
  );
  const megabytes = fetched.reduce((total, library) => total + library.megabytes, 0);
  const plan = `${namesOf(fetched)} for CUDA ${cuda.major} with ${manager.name}, about ${megabytes} MB, into ${cache}`;
  console.log(`${request.dryRun ? 'Would fetch' : 'Fetching'} ${plan}. NVIDIA's own licences cover them.`);
  if (request.dryRun) return;

  const folders = await install(manager, fetched, cuda, cache);
  const problems = missing.map(problemOf);
  const loaded = missing.filter((_, index) => problems[index] === undefined);
  if (loaded.length > 0) console.log(`Installed ${versionsOf(loaded)}.`);
  else for (const folder of folders) rmSync(folder, { recursive: true });
  if (loaded.length < missing.length) {
    const broken = namesOf(missing.filter((library) => !loaded.includes(library)));
    const cause = problems.find((problem) => problem !== undefined);
    throw new Error(`${manager.name}'s ${broken} would not load; try another package manager through --with. ${cause}`);
  }
}
