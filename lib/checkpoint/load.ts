import { constants, type FileHandle, open } from 'node:fs/promises';
import { dirname } from 'node:path';
import { expectOptions, expectText } from '../runtime/arguments.js';
import { refuseInCapture, WOULD_FREEZE } from '../runtime/capture.js';
import { type Device, type Place, placeOf } from '../runtime/device.js';
import { messageOf, show, WarpstepError } from '../runtime/errors.js';
import { strict } from '../runtime/strict.js';
import { upload } from '../tensor/host-transfer.js';
import { createTensor, Tensor } from '../tensor/tensor.js';
import { makeView } from '../tensor/view.js';
import {
  byteLengthOf,
  decodeHeader,
  FormatProblem,
  type Header,
  headerLength,
  LENGTH_BYTES,
  MAX_HEADER_BYTES,
} from './header.js';
import { PIECE_BYTES } from './save.js';
import { assignShards, decodeIndex } from './shards.js';
import type { StateDict } from './state-dict.js';

const OP = 'load';

/** Disposing it disposes the tensors that were loaded. */
export interface Checkpoint extends Disposable {
  tensors: StateDict;
  metadata: Record<string, string>;
  dispose(): void;
}

interface OpenFile {
  handle: FileHandle;
  size: number;
}

/** A safetensors file whose header has been checked. Its tensors' bytes begin at `start`. */
type CheckedFile = OpenFile & Header & { start: number };

async function readExactly({ handle }: OpenFile, target: Buffer, position: number): Promise<Buffer> {
  for (let done = 0; done < target.length;) {
    const { bytesRead } = await handle.read(target, done, target.length - done, position + done);
    if (bytesRead === 0) throw new FormatProblem('it was truncated while it was being read');
    done += bytesRead;
  }
  return target;
}

const startOf = (file: OpenFile, bytes: number) => readExactly(file, Buffer.alloc(Math.min(file.size, bytes)), 0);

/** The length with which a safetensors file begins ends in zero bytes, which no text has. */
async function isText(file: OpenFile): Promise<boolean> {
  return !(await startOf(file, LENGTH_BYTES)).includes(0);
}

async function checkHeader(file: OpenFile): Promise<CheckedFile> {
  const length = headerLength(await startOf(file, 32), file.size);
  const start = LENGTH_BYTES + length;
  const json = await readExactly(file, Buffer.allocUnsafe(length), LENGTH_BYTES);
  return { ...file, ...decodeHeader(json, file.size - start), start };
}

/** One call of `load`, with what it has opened and made so far. */
class Loading {
  readonly tensors = new Map<string, Tensor>();
  readonly #handles: FileHandle[] = [];

  constructor(readonly place: Place) {}

  /** Resolves to the metadata. */
  async read(path: string): Promise<Header['metadata']> {
    const file = await this.#open(path);
    if (path.endsWith('.json') && (await isText(file))) return this.#readShards(path, file);
    const checked = await checkHeader(file);
    await this.#readTensors(checked, () => true);
    return checked.metadata;
  }

  async #readShards(path: string, file: OpenFile): Promise<Header['metadata']> {
    if (file.size > MAX_HEADER_BYTES)
      throw new FormatProblem(`it has ${file.size} bytes, and an index may have 100 MB`);
    const index = decodeIndex(await readExactly(file, Buffer.allocUnsafe(file.size), 0));
    const shards = new Map<string, CheckedFile>();
    for (const name of new Set(index.shardOf.values())) {
      // Not joined, since that would resolve a `..` in `path` without following the links before it.
      const shard = await this.#open(`${dirname(path)}/${name}`)
        .then(checkHeader)
        .catch((error: unknown) => {
          // ENOENT would say that there is no checkpoint, and a program might then start afresh over it.
          if (!(error instanceof FormatProblem) && (error as NodeJS.ErrnoException).code !== 'ENOENT') throw error;
          throw new FormatProblem(`its shard ${show(name)} is unusable: ${messageOf(error)}`);
        });
      shards.set(name, shard);
    }
    const contents = new Map([...shards].map(([shard, { entries }]) => [shard, entries.map(({ name }) => name)]));
    const assigned = assignShards(index, contents);
    for (const [name, shard] of shards) await this.#readTensors(shard, (tensor) => assigned.get(tensor) === name);
    return Object.fromEntries([...shards.values(), index].flatMap(({ metadata }) => Object.entries(metadata)));
  }

  async #open(path: string): Promise<OpenFile> {
    // Opening a named pipe would otherwise wait for a writer.
    const handle = await open(path, constants.O_RDONLY | constants.O_NONBLOCK);
    this.#handles.push(handle);
    const stats = await handle.stat();
    if (!stats.isFile()) throw new FormatProblem('it is not a regular file');
    return { handle, size: stats.size };
  }

  async #readTensors(file: CheckedFile, isWanted: (name: string) => boolean): Promise<void> {
    const piece = Buffer.allocUnsafe(Math.min(PIECE_BYTES, file.size - file.start));
    // `unused` has been read, and ends at `position`.
    let [position, unused] = [file.start, piece.subarray(0, 0) as Buffer];
    for (const entry of file.entries) {
      const length = byteLengthOf(entry);
      if (!isWanted(entry.name)) {
        position += Math.max(0, length - unused.length);
        unused = unused.subarray(length);
        continue;
      }
      const tensor = createTensor(OP, entry.shape, {}, entry.dtype, this.place);
      this.tensors.set(entry.name, tensor);
      const { storage } = Tensor.viewOf(OP, entry.name, tensor);
      for (let done = 0; done < length;) {
        if (unused.length === 0) {
          unused = await readExactly(file, piece.subarray(0, file.size - position), position);
          position += unused.length;
        }
        const bytes = unused.subarray(0, length - done);
        upload(OP, makeView(storage, done, [bytes.length], [1], 'uint8', 0), bytes, 'uint8');
        unused = unused.subarray(bytes.length);
        done += bytes.length;
      }
    }
  }

  async closeFiles(): Promise<void> {
    await Promise.all(this.#handles.map((handle) => handle.close()));
  }
}

/** Its methods are not enumerable, so that it still spreads and compares as `{ tensors, metadata }`. */
function checkpointOf(tensors: ReadonlyMap<string, Tensor>, metadata: Header['metadata']): Checkpoint {
  const value = strict(function dispose() {
    for (const tensor of tensors.values()) tensor.dispose();
  });
  const methods = { dispose: { value }, [Symbol.dispose]: { value } };
  return Object.defineProperties({ tensors: Object.fromEntries(tensors), metadata }, methods) as Checkpoint;
}

async function readCheckpoint(path: string, options: { device?: Device } | undefined): Promise<Checkpoint> {
  const loading = new Loading(placeOf(OP, expectOptions(OP, options, ['device']).device));
  try {
    return checkpointOf(loading.tensors, await loading.read(expectText(OP, 'path', path)));
  } catch (error) {
    for (const tensor of loading.tensors.values()) tensor.dispose();
    throw error instanceof FormatProblem
      ? new WarpstepError('ERR_BAD_CHECKPOINT', `load: cannot read ${path}: ${error.message}`)
      : error;
  } finally {
    await loading.closeFiles();
  }
}

/**
 * Reads a safetensors file onto a device, or all the shards that a `.json` index lists. Every header is checked before
 * any tensor is allocated.
 */
export const load = strict(function load(path: string, options?: { device?: Device }): Promise<Checkpoint> {
  refuseInCapture(OP, WOULD_FREEZE);
  return readCheckpoint(path, options);
});
