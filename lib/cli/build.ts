// `warpstep build`: compiles the addon with cmake-js. CMakeLists.txt reads the settings from the environment.
import { spawnSync } from 'node:child_process';
import { availableParallelism } from 'node:os';
import { join, resolve } from 'node:path';
import { parseArgs } from 'node:util';
import { packageRoot } from './package.js';

const USAGE = `Usage: warpstep build [options]

Compiles the addon from source: with the CUDA back end if nvcc is found, else the CPU back end alone.

  --clean       forget the last build and its settings first
  --if-needed   do nothing if an addon already loads
  --out DIR     build in DIR/build; WARPSTEP_PREBUILD=DIR then loads that addon

Settings are environment variables, and last until --clean:

  WARPSTEP_CUDA                 ON, OFF or AUTO
  WARPSTEP_CUDA_ARCHITECTURES   such as "80-real;90", or AUTO for this machine's GPUs`;

const REQUIREMENTS =
  'It takes CMake 3.20, a C++17 compiler and make or ninja, and for the GPU the nvcc of CUDA 12 or 13';

function addonLoads(): Promise<boolean> {
  return import('../runtime/addon.js').then(
    () => true,
    () => false,
  );
}

function cmakeJs(step: string, out: string): void {
  const { status, error } = spawnSync(
    process.execPath,
    [require.resolve('cmake-js/bin/cmake-js'), step, '--directory', packageRoot, '--out', out, '--log-level', 'warn'],
    { stdio: 'inherit', env: { CMAKE_BUILD_PARALLEL_LEVEL: String(availableParallelism()), ...process.env } },
  );
  if (error) throw error;
  if (status !== 0) throw new Error(`the build failed at "${step}"; the cause is above. ${REQUIREMENTS}.`);
}

export async function buildCommand(args: string[]): Promise<number> {
  const { values } = parseArgs({
    args,
    options: {
      clean: { type: 'boolean' },
      'if-needed': { type: 'boolean' },
      out: { type: 'string' },
      help: { type: 'boolean', short: 'h' },
    },
  });
  if (values.help) {
    console.log(USAGE);
    return 0;
  }
  if (values['if-needed'] && (await addonLoads())) return 0;

  const out = join(resolve(values.out ?? packageRoot), 'build');
  if (values.clean) cmakeJs('clean', out);
  // Configuring every time is quick, and is what picks up a changed setting or a newly installed nvcc.
  cmakeJs('configure', out);
  cmakeJs('build', out);
  return 0;
}
