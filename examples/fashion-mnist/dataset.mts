// Reads Fashion-MNIST's IDX files, gzipped or not.
import { existsSync, readFileSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { gunzipSync } from 'node:zlib';

export const PIXELS = 28 * 28;
export const CLASSES = 10;

export interface Split {
  images: Uint8Array;
  labels: Uint8Array;
}

/** The bytes after the header of the file whose name starts with `stem`, such as `t10k-images`. */
function readIdx(directory: string, stem: string, itemShape: number[]): Uint8Array {
  const rank = itemShape.length + 1;
  // Some archives and unpackers write `.idx3` for `-idx3`.
  const names = ['-', '.'].flatMap((mark) => ['', '.gz'].map((suffix) => `${stem}${mark}idx${rank}-ubyte${suffix}`));
  const path = names.map((name) => join(directory, name)).find((file) => existsSync(file) && statSync(file).isFile());
  if (!path) throw new Error(`${directory} has no ${names[0]} or ${names[1]}`);
  let bytes = readFileSync(path);
  try {
    // By content, since browsers unpack downloads without renaming them.
    if (bytes[0] === 0x1f && bytes[1] === 0x8b) bytes = gunzipSync(bytes);
  } catch (cause) {
    throw new Error(`${path} is a damaged or truncated gzip file`, { cause });
  }
  const start = 4 + 4 * rank;
  const isIdx = bytes.length >= start && bytes.readUInt32BE(0) === 0x800 + rank;
  if (!isIdx || itemShape.some((extent, dim) => bytes.readUInt32BE(8 + 4 * dim) !== extent)) {
    throw new Error(`${path} is not an IDX file of bytes shaped [${['N', ...itemShape].join(', ')}]`);
  }
  const length = start + itemShape.reduce((size, extent) => size * extent, bytes.readUInt32BE(4));
  if (bytes.length !== length) throw new Error(`${path} should hold ${length} bytes, but holds ${bytes.length}`);
  return bytes.subarray(start);
}

function readSplit(directory: string, name: string): Split {
  const images = readIdx(directory, `${name}-images`, [28, 28]);
  const labels = readIdx(directory, `${name}-labels`, []);
  if (labels.length === 0 || images.length !== labels.length * PIXELS) {
    throw new Error(`${directory} has ${images.length / PIXELS} ${name} images and ${labels.length} labels`);
  }
  const wrong = labels.find((label) => label >= CLASSES);
  if (wrong !== undefined)
    throw new Error(`the ${name} labels in ${directory} must be below ${CLASSES}, but include ${wrong}`);
  return { images, labels };
}

/** The full set in `directory`, or else the 10,000 images that ship here, cut into 8,000 and 2,000. */
export function readDataset(directory?: string): { training: Split; validation: Split } {
  if (directory !== undefined)
    return { training: readSplit(directory, 'train'), validation: readSplit(directory, 't10k') };
  const { images, labels } = readSplit(fileURLToPath(new URL('data', import.meta.url)), 't10k');
  return {
    training: { images: images.subarray(0, 8000 * PIXELS), labels: labels.subarray(0, 8000) },
    validation: { images: images.subarray(8000 * PIXELS), labels: labels.subarray(8000) },
  };
}

/** 0 to count - 1 in an order that depends only on the seed, so that every rank and every resumed run sees the same. */
export function shuffled(count: number, seed: number): Int32Array {
  const order = Int32Array.from({ length: count }, (_, i) => i);
  for (let i = count - 1, state = seed; i > 0; i--) {
    state = (Math.imul(state, 1664525) + 1013904223) >>> 0;
    const j = Math.floor((state / 2 ** 32) * (i + 1));
    [order[i], order[j]] = [order[j], order[i]];
  }
  return order;
}
