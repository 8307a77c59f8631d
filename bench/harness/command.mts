// What the benchmark commands share: options, the description of the machine, and how they end.
import { mkdirSync, writeFileSync } from 'node:fs';
import { dirname } from 'node:path';
import { parseArgs, type ParseArgsConfig } from 'node:util';
import * as ws from 'warpstep';
import { shrink } from '../workloads/index.mjs';
import { messageOf } from './measure.mjs';

const COMMON_OPTIONS = {
  json: { type: 'string' },
  smoke: { type: 'boolean', default: false },
} as const;

export const PEER_OPTIONS = {
  'no-peer': { type: 'boolean' },
  python: { type: 'string', default: 'python3' },
} as const;

export const PEER_USAGE = `  --no-peer      leave out PyTorch
  --python PATH  the Python that has PyTorch and torchvision (python3)`;

const COMMON_USAGE = `  --json FILE    also write the figures to FILE
  --smoke        tiny shapes on any device: shows that it runs, not how fast`;

/** Reads the command line, with the common options added to `options`. On --help it prints `usage` and exits. */
export function parseCommand<T extends NonNullable<ParseArgsConfig['options']>>(usage: string, options: T) {
  if (process.argv.includes('--help')) {
    console.log(`${usage}\n${COMMON_USAGE}`);
    process.exit(0);
  }
  return parseArgs({ allowPositionals: true, options: { ...COMMON_OPTIONS, ...options } });
}

export function numberOption(name: string, text: string | undefined, least: number): number | undefined {
  if (text === undefined) return undefined;
  const value = text.trim() === '' ? NaN : Number(text);
  if (!Number.isFinite(value) || value < least)
    throw new Error(`${name} takes a number of at least ${least}, not "${text}"`);
  return value;
}

/** The items whose name matches any of the patterns; all of them if there are none. */
export function select<T extends { name: string }>(items: T[], patterns: string[]) {
  const filter = new RegExp(patterns.join('|'), 'i');
  const chosen = items.filter(({ name }) => filter.test(name));
  if (chosen.length === 0) throw new Error(`no name matches ${String(filter)}; one of them is "${items[0].name}"`);
  return chosen;
}

export function requireGpu(smoke: boolean) {
  if (!smoke && ws.defaultDevice() === 'cpu')
    throw new Error('the benchmarks need a GPU; --smoke runs them at tiny sizes on the CPU');
}

export const sizing = (smoke: boolean): typeof shrink => (smoke ? shrink : (spec) => spec);

export interface RunDescription {
  card: string;
  node: string;
  pytorch?: string;
  date: string;
  smoke: boolean;
  /** How long each figure was timed for. */
  seconds?: number;
}

export function describeRun(smoke: boolean): RunDescription {
  return { card: ws.deviceName(), node: process.version, date: new Date().toISOString().slice(0, 10), smoke };
}

export function writeJson(path: string | undefined, results: object): void {
  if (path === undefined) return;
  mkdirSync(dirname(path), { recursive: true });
  writeFileSync(path, `${JSON.stringify(results, undefined, 2)}\n`);
}

/** `main` returns the failures that did not stop it. Any of them, or a throw, makes the exit status 1. */
export async function runCommand(main: () => Promise<string[]> | string[]) {
  try {
    const failures = await main();
    for (const failure of failures.slice(0, 20)) console.error(`FAILED ${failure.slice(0, 240)}`);
    if (failures.length > 20) console.error(`and ${failures.length - 20} more failures`);
    if (failures.length > 0) process.exitCode = 1;
  } catch (error) {
    console.error(messageOf(error));
    process.exitCode = 1;
  }
}
