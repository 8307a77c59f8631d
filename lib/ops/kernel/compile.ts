// Compiles a user's kernel, through a cache on disk. The cache only saves time, so nothing that is wrong with it fails.
import { createHash } from 'node:crypto';
import { mkdirSync, readFileSync, renameSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { partialPathFor } from '../../checkpoint/partial.js';
import { native } from '../../runtime/addon.js';
import { Owned } from '../../runtime/owned.js';
import type { Program } from './definition.js';

const DIGEST_BYTES = 32;
const digestOf = (data: string | Uint8Array) => createHash('sha256').update(data).digest();

/** A file holds its image's digest and then the image, since the driver may crash on a damaged one. */
function readImage(path: string): Uint8Array | undefined {
  try {
    const file = readFileSync(path);
    const image = file.subarray(DIGEST_BYTES);
    return digestOf(image).equals(file.subarray(0, DIGEST_BYTES)) ? image : undefined;
  } catch {
    return undefined;
  }
}

function writeImage(path: string, image: Uint8Array): void {
  const partial = partialPathFor(path);
  const removal = new Owned(native.ownPartialFile(partial));
  try {
    mkdirSync(dirname(path), { recursive: true, mode: 0o700 });
    writeFileSync(partial, Buffer.concat([digestOf(image), image]));
    renameSync(partial, path);
  } catch {
    // The next process compiles it again.
  } finally {
    removal.dispose();
  }
}

export function imageOf({ name, source }: Program, capability: number): Uint8Array {
  const libraries = native.libraryCache();
  if (libraries === '') return native.compileKernel(source, name, capability);
  const key = digestOf(`${native.nvrtcVersion()} ${capability} ${source}`).toString('hex');
  const path = join(dirname(libraries), 'kernels', key);
  let image = readImage(path);
  if (!image) writeImage(path, (image = native.compileKernel(source, name, capability)));
  return image;
}
