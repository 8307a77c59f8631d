// `warpstep run`: starts a script once for each rank of this machine. Nothing here loads the addon.
import { WarpstepError } from '../runtime/errors.js';
import { rankEnvironments } from './run/environment.js';
import { HELP, parseRunOptions } from './run/options.js';
import { supervise } from './run/supervisor.js';

const USAGE_ERROR = 2;

/** Resolves to the exit code once no rank is left. */
export async function runCommand(args: string[]): Promise<number> {
  try {
    const options = parseRunOptions(args);
    if (options === 'help') {
      console.log(HELP);
      return 0;
    }
    return await supervise(options.command, await rankEnvironments(options), options.graceMs);
  } catch (error) {
    if (!(error instanceof WarpstepError)) throw error;
    console.error(`${error.message}\nSee \`warpstep run --help\`.`);
    return USAGE_ERROR;
  }
}
