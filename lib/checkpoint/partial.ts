// The name of a checkpoint that is still being written. The launcher uses this too, so it must not load the addon.
import { basename } from 'node:path';

export const PARTIAL_START = '.warpstep-';
export const PARTIAL_END = '.partial';

export function isPartialFile(path: string): boolean {
  return basename(path).startsWith(PARTIAL_START) && path.endsWith(PARTIAL_END);
}
