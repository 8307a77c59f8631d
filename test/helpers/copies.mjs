// Checks one copy byte for byte. Data goes in and out as raw bytes, so the copy is the only kernel that runs.
import * as ws from 'warpstep';
import { bytesPerElement, castValues, DTYPES, encodeValues } from '../reference/cast.mjs';
import { broadcast, positionsOf, sizeOf } from '../reference/layout.mjs';
import { assertSame } from './assertions.mjs';
import { Random } from './random.mjs';
import { planLayout } from './tensors.mjs';

const PALETTE_SIZE = 256;
const GAP_BYTE = 1;

/** Values that stay distinct in every dtype, with enough zeros for a cast to bool to say something. */
function paletteOf(dtype) {
  const random = new Random(2);
  const draw = (index) => (index % (dtype === 'bool' ? 2 : 8) === 0 ? 0 : random.normal(0, 100));
  return castValues(
    Array.from({ length: PALETTE_SIZE }, (_, index) => [draw(index), draw(index)]),
    dtype,
  );
}

const PALETTES = Object.fromEntries(DTYPES.map((dtype) => [dtype, paletteOf(dtype)]));

/** The bytes of a whole storage whose view holds palette[picks[i]] as element i. */
function paint(layout, dtype, palette, picks) {
  const [width, colours] = [bytesPerElement(dtype), encodeValues(palette, dtype)];
  const bytes = new Uint8Array(layout.storageSize * width).fill(GAP_BYTE);
  positionsOf(layout).forEach((position, index) => {
    for (let byte = 0; byte < width; byte++) bytes[position * width + byte] = colours[picks[index] * width + byte];
  });
  return bytes;
}

export function assertSameBytes(t, actual, expected, label) {
  if (Buffer.compare(actual, expected) === 0) t.pass();
  else assertSame(t, actual, expected, `${label}, in bytes`);
}

/**
 * Copies random values into a view of `shape`, and checks the destination's whole storage, gaps included.
 * `from` and `to` each take dtype ('float32'), device, pinned and planLayout's options; `from` may have its own shape.
 */
export async function checkCopy(t, { shape, device, from = {}, to = {} }) {
  const [source, destination] = [from, to].map((side) => ({ dtype: 'float32', shape, device, ...side }));
  const [sourceLayout, destinationLayout] = [source, destination].map((side) => planLayout(side.shape, side));
  const random = new Random(sourceLayout.storageSize);
  const picks = new Uint8Array(sizeOf(source.shape)).map(() => random.bits());
  const palette = PALETTES[source.dtype];
  const expected = paint(
    destinationLayout,
    destination.dtype,
    castValues(palette, destination.dtype),
    source.shape === shape ? picks : broadcast(picks, source.shape, shape),
  );
  const storageOf = (bytes, { dtype, device, pinned }) =>
    ws.fromBytes(bytes, { dtype, device, pinned, shape: [bytes.length / bytesPerElement(dtype)] });
  let reading;
  ws.scope(() => {
    const input = storageOf(paint(sourceLayout, source.dtype, palette, picks), source);
    const output = storageOf(new Uint8Array(expected.length).fill(GAP_BYTE), destination);
    destinationLayout.viewOf(output).copyFrom(sourceLayout.viewOf(input));
    reading = output.bytes();
  });
  assertSameBytes(t, await reading, expected, JSON.stringify({ shape, from, to }));
}
