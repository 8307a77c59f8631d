#!/usr/bin/env node
import { messageOf } from '../runtime/errors.js';
import { manifest } from './package.js';

const USAGE = `Usage: warpstep <command> [options]

  doctor   check the addon, the driver, the GPUs and NVIDIA's libraries
  setup    fetch those of cuBLAS, cuDNN, NVRTC and NCCL that are missing
  build    compile the addon from source
  run      start a script on several ranks

Each command takes --help. \`warpstep --version\` prints the version.`;

// Each command loads its own code, since `build` and `doctor` must start where the addon does not load.
async function main(argv: string[]): Promise<number> {
  const command = argv.at(0);
  const args = argv.slice(1);
  switch (command) {
    case 'doctor':
      return (await import('./doctor.js')).doctorCommand(args);
    case 'setup':
      return (await import('./setup.js')).setupCommand(args);
    case 'build':
      return (await import('./build.js')).buildCommand(args);
    case 'run':
      return (await import('./run.js')).runCommand(args);
    case '--version':
      console.log(manifest.version);
      return 0;
    case '--help':
    case '-h':
      console.log(USAGE);
      return 0;
    default:
      console.error(command === undefined ? USAGE : `warpstep: unknown command ${JSON.stringify(command)}\n\n${USAGE}`);
      return 2;
  }
}

function isUsageError(error: unknown): boolean {
  return error instanceof Error && 'code' in error && String(error.code).startsWith('ERR_PARSE_ARGS');
}

main(process.argv.slice(2)).then(
  (status) => (process.exitCode = status),
  (error: unknown) => {
    console.error(`warpstep: ${messageOf(error)}`);
    process.exitCode = isUsageError(error) ? 2 : 1;
  },
);
