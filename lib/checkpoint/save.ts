import { writeFileSync } from 'node:fs';
import { getSystemErrorMap } from 'node:util';
import type { FileId } from '../../binding.js';
import { native } from '../runtime/addon.js';
import { expectOptions, expectRecord, expectText } from '../runtime/arguments.js';
import { refuseInCapture, WOULD_WAIT } from '../runtime/capture.js';
import { CPU, type Place } from '../runtime/device.js';
import { show, unexpected } from '../runtime/errors.js';
import { Owned, Resources } from '../runtime/owned.js';
import { startAll } from '../runtime/promises.js';
import { streamFor } from '../runtime/stream.js';
import { strict } from '../runtime/strict.js';
import { copy } from '../tensor/copy.js';
import { BYTES } from '../tensor/dtype.js';
import { slice } from '../tensor/reshaping.js';
import { contiguousStrides } from '../tensor/shape.js';
import { Storage } from '../tensor/storage.js';
import { Tensor } from '../tensor/tensor.js';
import { makeView, slot, type View } from '../tensor/view.js';
import type { StateDict } from './state-dict.js';
import { encodeHeader } from './header.js';
import { Replacement } from './replacement.js';

const OP = 'save';
export const PIECE_BYTES = 32 << 20;

const bytesOf = (view: View) => view.size * BYTES[view.dtype];

/** Cuts a view into runs of its row-major order, none larger than a piece. */
function* piecesOf(view: View): Generator<View> {
  if (bytesOf(view) <= PIECE_BYTES) {
    yield view;
    return;
  }
  const dim = view.shape.findIndex((extent) => extent > 1);
  const step = Math.max(1, Math.floor(PIECE_BYTES / (bytesOf(view) / view.shape[dim])));
  for (let start = 0; start < view.shape[dim]; start += step) yield* piecesOf(slice(view, dim, start, start + step));
}

/**
 * Queues the whole file on the streams, through one piece of memory on each device. Later work on those streams runs
 * after it, which is what keeps the values as they were at the call without a copy of them all.
 */
function queueWrites(file: FileId, start: number, views: readonly View[], temporaries: Resources): void {
  const capacity = Math.min(
    PIECE_BYTES,
    views.reduce((total, view) => total + bytesOf(view), 0),
  );
  const pinned = views.some((view) => view.storage.place !== CPU);
  const stages = new Map<Place, Storage>();
  const stageOn = (place: Place) => {
    if (!stages.has(place))
      stages.set(place, temporaries.add(Storage.allocate(OP, place, capacity, pinned && place === CPU)));
    return stages.get(place) as Storage;
  };
  let [position, filled, place] = [start, 0, CPU];
  const flush = () => {
    if (filled === 0) return;
    const [packed, host] = [place, CPU].map((where) => makeView(stageOn(where), 0, [filled], [1], 'uint8', 0));
    copy(OP, host, packed);
    native.writeFile(streamFor(OP, CPU), file, position, filled, slot(host));
    position += filled;
    filled = 0;
  };
  for (const piece of views.flatMap((view) => [...piecesOf(view)])) {
    if (piece.storage.place !== place || filled + bytesOf(piece) > capacity) flush();
    place = piece.storage.place;
    copy(
      OP,
      makeView(
        stageOn(place),
        filled / BYTES[piece.dtype],
        piece.shape,
        contiguousStrides(piece.shape),
        piece.dtype,
        0,
      ),
      piece,
    );
    filled += bytesOf(piece);
  }
  flush();
}

async function writeContents(descriptor: number, path: string, header: Buffer, views: readonly View[]): Promise<void> {
  writeFileSync(descriptor, header);
  const file = new Owned(native.wrapFile(descriptor));
  try {
    const temporaries = new Resources();
    temporaries.guard(() => {
      queueWrites(file.id, header.length, views, temporaries);
    });
    temporaries.dispose();
    const places = new Set([CPU, ...views.map((view) => view.storage.place)]);
    await startAll(places, (place) => native.synchronizeStream(streamFor(OP, place)));
    const errno = -native.fileError(file.id);
    if (errno === 0) return;
    const [code, reason] = getSystemErrorMap().get(errno) ?? ['UNKNOWN', `error ${-errno}`];
    throw Object.assign(new Error(`${code}: ${reason}, write '${path}'`), { code, errno, syscall: 'write', path });
  } finally {
    file.dispose();
  }
}

/**
 * Writes a safetensors file, atomically, with the values as they are at the call. If it fails, the previous file stays
 * whole; a failure of the file system rejects with Node's own error, such as ENOSPC.
 */
export const save = strict(function save(
  path: string,
  tensors: StateDict,
  options?: { metadata?: Record<string, string> },
): Promise<void> {
  refuseInCapture(OP, WOULD_WAIT);
  return saveOutsideCapture(path, tensors, options);
});

async function saveOutsideCapture(...[path, tensors, options]: Parameters<typeof save>): Promise<void> {
  expectText(OP, 'path', path);
  const { metadata = {} } = expectOptions(OP, options, ['metadata']);
  for (const [key, value] of Object.entries(expectRecord(OP, 'metadata', metadata))) {
    if (typeof value !== 'string') throw unexpected(OP, `metadata[${show(key)}]`, 'a string', value);
  }
  // Widest first, so that every tensor is aligned to its dtype.
  const named = Object.entries(expectRecord(OP, 'tensors', tensors))
    .map(([name, tensor]) => ({ name, view: Tensor.viewOf(OP, `tensors[${show(name)}]`, tensor) }))
    .sort((a, b) => BYTES[b.view.dtype] - BYTES[a.view.dtype]);
  const header = encodeHeader({
    entries: named.map(({ name, view }) => ({ name, dtype: view.dtype, shape: view.shape })),
    metadata,
  });
  const replacement = new Replacement(path);
  await replacement.commitAfter(
    writeContents(
      replacement.descriptor,
      path,
      header,
      named.map(({ view }) => view),
    ),
  );
}
