// The one place that loads the addon.
import { join } from 'node:path';
import nodeGypBuild from 'node-gyp-build';
import type { Binding } from '../../binding.js';
import { type ErrorCode, messageOf, WarpstepError } from './errors.js';

function load(): { native: Binding; addonPath: string } {
  const root = join(__dirname, '..', '..');
  try {
    return { native: nodeGypBuild(root) as Binding, addonPath: nodeGypBuild.resolve(root) };
  } catch (cause) {
    throw new WarpstepError(
      'ERR_DEVICE_UNAVAILABLE',
      `warpstep has no native addon that loads on this machine (${process.platform}-${process.arch}). ` +
        `Build one with:\n\n  npx warpstep build\n\nThe loader said: ${messageOf(cause).trim()}`,
      { cause },
    );
  }
}

export const { native, addonPath } = load();

native.setErrorFactory((code, message) => new WarpstepError(code as ErrorCode, message));
