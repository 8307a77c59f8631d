// Checks warpstep on the default device against PyTorch. The two sides exchange tensors as safetensors files.
import { spawnSync } from 'node:child_process';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { isDeepStrictEqual, parseArgs } from 'node:util';
import * as ws from 'warpstep';
import { computeCases, dtypeSamples } from './cases.mjs';

const COMPARE = fileURLToPath(new URL('compare.py', import.meta.url));

const contentsOf = async (tensor: ws.Tensor) => [tensor.dtype, tensor.shape, await tensor.read()];

/** The names of the tensors in `expected` that the file lacks or holds differently. */
async function misread(path: string, expected: ws.StateDict): Promise<string[]> {
  const { tensors } = await ws.load(path);
  const wrong = [];
  for (const [name, tensor] of Object.entries(expected)) {
    if (!(name in tensors) || !isDeepStrictEqual(await contentsOf(tensors[name]), await contentsOf(tensor)))
      wrong.push(name);
  }
  return wrong;
}

async function agrees(python: string, directory: string): Promise<boolean> {
  console.log(`warpstep on ${ws.defaultDevice()} (${ws.deviceName()})`);
  const [ours, theirs] = ['warpstep', 'pytorch'].map((name) => join(directory, `${name}.safetensors`));
  const samples = dtypeSamples();
  const cases = [samples, ...computeCases()];
  const entries = cases.flatMap(({ tensors }, i) =>
    Object.entries(tensors).map(([key, value]) => [`${i}/${key}`, value] as const),
  );
  const described = cases.map(({ name, kind, settings }) => ({ name, kind, settings }));
  await ws.save(ours, Object.fromEntries(entries), { metadata: { cases: JSON.stringify(described) } });

  const { status, error } = spawnSync(python, [COMPARE, ours, theirs], { stdio: 'inherit' });
  if (error) throw new Error(`cannot start ${python} (${error.message}); name a Python with --python`);
  if (status !== 0) return false;

  const wrong = await misread(theirs, samples.tensors);
  if (wrong.length > 0) console.error(`MISMATCH reading Python's safetensors file: ${wrong.join(', ')}`);
  else console.log(`read Python's safetensors file in ${Object.keys(samples.tensors).length} dtypes`);
  return wrong.length === 0;
}

const directory = mkdtempSync(join(tmpdir(), 'warpstep-parity-'));
try {
  const { values } = parseArgs({ options: { python: { type: 'string', default: 'python3' } } });
  const passed = await agrees(values.python, directory);
  console.log(passed ? 'parity holds' : 'parity FAILED');
  process.exitCode = passed ? 0 : 1;
} catch (error) {
  console.error(error instanceof Error ? error.message : error);
  process.exitCode = 1;
} finally {
  rmSync(directory, { recursive: true });
}
