import { constants, type FileHandle, open } from 'node:fs/promises';
import { expectOptions, expectText } from '../runtime/arguments.js';
import { refuseInCapture, WOULD_FREEZE } from '../runtime/capture.js';
import { type Device, type Place, placeOf } from '../runtime/device.js';
import { WarpstepError } from '../runtime/errors.js';
import { strict } from '../runtime/strict.js';
import { upload } from '../tensor/host-transfer.js';
import { createTensor, Tensor } from '../tensor/tensor.js';
import { makeView } from '../tensor/view.js';
import type { StateDict } from './state-dict.js';
import { byteLengthOf, decodeHeader, type Entry, FormatProblem, headerLength, LENGTH_BYTES } from './header.js';
import { PIECE_BYTES } from './save.js';

const OP = 'load';

export interface Checkpoint {
  tensors: StateDict;
  metadata: Record<string, string>;
}

async function readExactly(file: FileHandle, target: Buffer, position: number): Promise<Buffer> {
  for (let done = 0; done < target.length;) {
    const { bytesRead } = await file.read(target, done, target.length - done, position + done);
    if (bytesRead === 0) throw new FormatProblem('it was truncated while it was being read');
    done += bytesRead;
  }
  return target;
}

async function readTensors(
  file: FileHandle,
  start: number,
  end: number,
  entries: readonly Entry[],
  place: Place,
): Promise<StateDict> {
  const piece = Buffer.allocUnsafe(Math.min(PIECE_BYTES, end - start));
  const loaded: [string, Tensor][] = [];
  let [position, unused] = [start, piece.subarray(0, 0) as Buffer];
  try {
    for (const entry of entries) {
      const tensor = createTensor(OP, entry.shape, {}, entry.dtype, place);
      loaded.push([entry.name, tensor]);
      const { storage } = Tensor.viewOf(OP, entry.name, tensor);
      for (let done = 0, length = byteLengthOf(entry); done < length;) {
        if (unused.length === 0) {
          unused = await readExactly(file, piece.subarray(0, end - position), position);
          position += unused.length;
        }
        const bytes = unused.subarray(0, length - done);
        upload(OP, makeView(storage, done, [bytes.length], [1], 'uint8', 0), bytes, 'uint8');
        unused = unused.subarray(bytes.length);
        done += bytes.length;
      }
    }
  } catch (error) {
    for (const [, tensor] of loaded) tensor.dispose();
    throw error;
  }
  return Object.fromEntries(loaded);
}

async function readCheckpoint(path: string, options: { device?: Device } | undefined): Promise<Checkpoint> {
  const place = placeOf(OP, expectOptions(OP, options, ['device']).device);
  // Opening a named pipe would otherwise wait for a writer.
  const file = await open(expectText(OP, 'path', path), constants.O_RDONLY | constants.O_NONBLOCK);
  try {
    const stats = await file.stat();
    if (!stats.isFile()) throw new FormatProblem('it is not a regular file');
    const { size } = stats;
    const length = headerLength(await readExactly(file, Buffer.alloc(Math.min(size, 32)), 0), size);
    const start = LENGTH_BYTES + length;
    const { entries, metadata } = decodeHeader(
      await readExactly(file, Buffer.allocUnsafe(length), LENGTH_BYTES),
      size - start,
    );
    return { tensors: await readTensors(file, start, size, entries, place), metadata };
  } catch (error) {
    throw error instanceof FormatProblem
      ? new WarpstepError('ERR_BAD_CHECKPOINT', `load: cannot read ${path}: ${error.message}`)
      : error;
  } finally {
    await file.close();
  }
}

/** Reads a safetensors file onto a device. The whole header is checked before any tensor is allocated. */
export const load = strict(function load(path: string, options?: { device?: Device }): Promise<Checkpoint> {
  refuseInCapture(OP, WOULD_FREEZE);
  return readCheckpoint(path, options);
});
