import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';

/** A new empty folder, removed when the test ends. */
export function temporaryFolder(t) {
  const folder = mkdtempSync(join(tmpdir(), 'warpstep-test-'));
  t.teardown(() => rmSync(folder, { recursive: true, force: true }));
  return folder;
}

/** A path in a folder of its own, with no file there yet. */
export const checkpointPath = (t) => join(temporaryFolder(t), 'run.safetensors');

/** A safetensors file's bytes. `header` is an object, or the text or bytes to use as they are. */
export function safetensorsBytes(header, data = Buffer.alloc(0)) {
  const json = Buffer.from(typeof header === 'string' || Buffer.isBuffer(header) ? header : JSON.stringify(header));
  return Buffer.concat([lengthField(json.length), json, data]);
}

export function lengthField(length) {
  const field = Buffer.alloc(8);
  field.writeBigUInt64LE(BigInt(length));
  return field;
}
