// Launches every variant of every kernel that one rank can reach, or with arguments those files of launches/. The
// tests check the values; this is for tools that watch the accesses.
import { readdirSync } from 'node:fs';
import * as ws from 'warpstep';
import { device } from './tensors.mjs';

const folder = new URL('launches/', import.meta.url);
const all = readdirSync(folder).filter((name) => name.endsWith('.mjs'));
for (const name of process.argv.length > 2 ? process.argv.slice(2) : all) {
  await import(new URL(name, folder).href);
  await ws.synchronize(device);
}
