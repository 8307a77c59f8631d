// Checks warpstep on the default device against PyTorch. The two sides exchange tensors as safetensors files.
import { spawn } from 'node:child_process';
import { existsSync, mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { parseArgs } from 'node:util';
import * as ws from 'warpstep';
import { runCommand, select } from '../../bench/harness/command.mjs';
import { messageOf } from '../../bench/harness/measure.mjs';
import { computeCalls } from './calls.mjs';
import { type Case, prefixed } from './case.mjs';
import { computeFiles, readPythonFiles } from './files.mjs';
import { computeKernels } from './kernels.mjs';
import { computeResNet, computeRetinaNet, computeTransformer } from './models.mjs';

const COMPARE = fileURLToPath(new URL('compare.py', import.meta.url));

const SUITES = [
  { name: 'files', compute: computeFiles },
  { name: 'kernels', compute: computeKernels },
  { name: 'calls', compute: () => computeCalls('tiny') },
  // A few rows of the real widths, which reach the kernels that large calls use.
  { name: 'widths', compute: () => computeCalls('small') },
  { name: 'transformer', compute: computeTransformer },
  { name: 'resnet', compute: computeResNet },
  { name: 'retinanet', compute: computeRetinaNet },
];

const USAGE = `Usage: node scripts/parity/check.mjs [SUITE...] [--python PATH]
The suites are ${SUITES.map(({ name }) => name).join(', ')}. Python needs torch, torchvision and safetensors, but no GPU.`;

async function saveCases(path: string, compute: () => Case[]) {
  const { tensors, described } = ws.scope(() => {
    const cases = compute();
    return {
      tensors: Object.fromEntries(cases.flatMap(({ tensors }, i) => Object.entries(prefixed(String(i), tensors)))),
      described: JSON.stringify(cases.map(({ name, kind, settings }) => ({ name, kind, settings }))),
    };
  });
  await ws.save(path, tensors, { metadata: { cases: described } });
  for (const tensor of Object.values(tensors)) tensor.dispose();
}

/** Python compares each suite while the next is computed. Gives the failures. */
async function compareSuites(suites: typeof SUITES, python: string, directory: string): Promise<string[]> {
  const failures = [];
  const child = spawn(python, [COMPARE, directory], { stdio: ['pipe', 'inherit', 'inherit'] });
  const ended = new Promise<string[]>((resolve) => {
    child.on('error', (error) => {
      resolve([`cannot start ${python} (${error.message}); name a Python with --python`]);
    });
    child.on('close', (status) => {
      resolve(status === 0 ? [] : ['the comparison with PyTorch']);
    });
  });
  // A Python that has gone shows in its exit status.
  child.stdin.on('error', () => undefined);
  for (const { name, compute } of child.pid === undefined ? [] : suites) {
    try {
      await saveCases(join(directory, `${name}.cases`), compute);
      child.stdin.write(`${name}.cases\n`);
    } catch (error) {
      failures.push(`${name}: ${messageOf(error)}`);
    }
  }
  child.stdin.end();
  return [...failures, ...(await ended)];
}

await runCommand(async () => {
  const { values, positionals } = parseArgs({
    allowPositionals: true,
    options: { python: { type: 'string', default: 'python3' }, help: { type: 'boolean' } },
  });
  if (values.help) {
    console.log(USAGE);
    return [];
  }
  const suites = select(SUITES, positionals);
  console.log(`warpstep on ${ws.defaultDevice()} (${ws.deviceName()})`);
  const directory = mkdtempSync(join(tmpdir(), 'warpstep-parity-'));
  try {
    const failures = await compareSuites(suites, values.python, directory);
    if (existsSync(join(directory, 'samples.safetensors')))
      await readPythonFiles(directory).catch((error: unknown) => failures.push(messageOf(error)));
    console.log(failures.length === 0 ? 'parity holds' : 'parity FAILED');
    return failures;
  } finally {
    rmSync(directory, { recursive: true });
  }
});
