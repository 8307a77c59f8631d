import { fileURLToPath } from 'node:url';
import { runFixture } from '../helpers/child.mjs';

/** Runs the `warpstep` command. */
export const warpstep = (args, options) => runFixture('../../dist/cli/main.js', args, options);

/** An environment in which node-gyp-build finds no addon. */
export const WITHOUT_ADDON = { WARPSTEP_PREBUILD: fileURLToPath(new URL('.', import.meta.url)) };
