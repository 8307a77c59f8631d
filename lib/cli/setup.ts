// `warpstep setup`: gets the NVIDIA libraries that are missing.
import { parseArgs } from 'node:util';

const USAGE = `Usage: warpstep setup [options] [cuBLAS] [cuDNN] [NVRTC] [NCCL]

Fetches the libraries that are missing, or those of the named ones, in versions that suit the driver. They go into
~/.cache/warpstep/libraries (or under XDG_CACHE_HOME), where warpstep finds them.

  --with NAME    the package manager: micromamba, mamba, conda or pip (default: the first that is there)
  --cuda X.Y     fetch for this CUDA rather than the driver's, as on a machine without one
  --dry-run      say what would be fetched, and stop
  --quiet        say nothing if there is nothing to fetch`;

export async function setupCommand(args: string[]): Promise<number> {
  const { values, positionals } = parseArgs({
    args,
    allowPositionals: true,
    options: {
      with: { type: 'string' },
      cuda: { type: 'string' },
      'dry-run': { type: 'boolean', default: false },
      quiet: { type: 'boolean', default: false },
      help: { type: 'boolean', short: 'h' },
    },
  });
  if (values.help) {
    console.log(USAGE);
    return 0;
  }
  const { fetchMissing } = await import('./setup/fetch.js');
  const { cuda, quiet } = values;
  await fetchMissing({ names: positionals, cuda, manager: values.with, dryRun: values['dry-run'], quiet });
  return 0;
}
