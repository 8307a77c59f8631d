import { fileURLToPath } from 'node:url';
import { runFixture } from '../helpers/child.mjs';

/** Runs the `warpstep` command. */
export const warpstep = (args, options) => runFixture('../../dist/cli/main.js', args, options);

/** An environment in which node-gyp-build finds no addon. */
export const WITHOUT_ADDON = { WARPSTEP_PREBUILD: fileURLToPath(new URL('.', import.meta.url)) };

/** Options that make the addon describe another machine; see test/fixtures/cli/pretend.mjs. */
export function pretending(machine, env) {
  return {
    env: {
      WARPSTEP_DEVICE: undefined,
      CUDA_VISIBLE_DEVICES: undefined,
      XDG_CACHE_HOME: undefined,
      PRETEND: JSON.stringify(machine),
      ...env,
    },
    nodeOptions: ['--import', new URL('../fixtures/cli/pretend.mjs', import.meta.url).href],
  };
}
