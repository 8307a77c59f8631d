// The command line of `warpstep run`.
import { resolve } from 'node:path';
import { parseArgs } from 'node:util';
import { DEFAULT_PORT, PORTS, WORLD_SIZES } from '../../distributed/rendezvous.js';
import { expectNumber, expectText, integersIn, type Range } from '../../runtime/arguments.js';
import { invalid, messageOf, show } from '../../runtime/errors.js';

export const OP = 'warpstep run';
const DEFAULT_GRACE_MS = 30_000;
export const LONGEST_TIMER_MS = 2 ** 31 - 1;

export const HELP = `Usage: warpstep run --nproc N [options] script.js [arguments of the script]

Starts N ranks of a script on this machine, labels their output and passes signals on.
When one rank fails, it stops the others and exits with that rank's code.

  --nproc N        ranks on this machine, usually one for each GPU
  --share-gpu      put every rank on one GPU (for testing: it is slow)
  --timeout-ms T   how long a rank waits for the others (default 10 minutes)
  --grace-ms T     how long a rank that was asked to stop has to save its state (default ${DEFAULT_GRACE_MS})
  -h, --help       show this text

On several machines, run it on each with the same secret in WARPSTEP_TOKEN:

  --nnodes M       the number of machines, each with N ranks
  --node-rank K    this machine, from 0 to M - 1
  --address A      the address of machine 0 (default 127.0.0.1 on one machine)
  --port P         its port (default ${DEFAULT_PORT}, or a free one on one machine)`;

const OPTIONS = {
  nproc: { type: 'string' },
  nnodes: { type: 'string' },
  'node-rank': { type: 'string' },
  address: { type: 'string' },
  port: { type: 'string' },
  'share-gpu': { type: 'boolean' },
  'timeout-ms': { type: 'string' },
  'grace-ms': { type: 'string' },
  help: { type: 'boolean', short: 'h' },
} as const;

export interface RunOptions {
  nproc: number;
  nnodes: number;
  nodeRank: number;
  address: string;
  /** Undefined for any free one. */
  port: number | undefined;
  shareGpu: boolean;
  timeoutMs: number | undefined;
  graceMs: number;
  /** The script and its arguments. */
  command: string[];
}

/** Everything after the script is the script's, even what looks like one of our options. */
function splitAtScript(args: string[]) {
  const { tokens } = parseArgs({ args, options: OPTIONS, strict: false, tokens: true });
  const start = tokens.find(({ kind }) => kind === 'positional')?.index ?? args.length;
  try {
    return { values: parseArgs({ args: args.slice(0, start), options: OPTIONS }).values, rest: args.slice(start) };
  } catch (error) {
    throw invalid(OP, messageOf(error));
  }
}

function integer(name: string, text: string | undefined, range: Range): number | undefined {
  return text === undefined ? undefined : expectNumber(OP, name, /^\d+$/.test(text) ? Number(text) : text, range);
}

function missing(problem: string): never {
  throw invalid(OP, problem);
}

function findScript(script: string): string {
  // Absolute, so that Node cannot take it for an option.
  const path = resolve(script);
  try {
    require.resolve(path);
  } catch {
    throw invalid(OP, `there is no script at ${show(script)}`);
  }
  return path;
}

export function parseRunOptions(args: string[]): RunOptions | 'help' {
  const { values, rest } = splitAtScript(args);
  if (values.help) return 'help';
  const nproc = integer('--nproc', values.nproc, WORLD_SIZES) ?? missing('--nproc is required');
  const nnodes = integer('--nnodes', values.nnodes, WORLD_SIZES) ?? 1;
  expectNumber(OP, '--nproc times --nnodes', nproc * nnodes, WORLD_SIZES);
  const alone = nnodes === 1;
  const script = rest.at(0) ?? missing('name the script to run');
  return {
    nproc,
    nnodes,
    nodeRank:
      integer('--node-rank', values['node-rank'], integersIn(0, nnodes - 1)) ??
      (alone ? 0 : missing('several machines need --node-rank')),
    address: expectText(
      OP,
      '--address',
      values.address ?? (alone ? '127.0.0.1' : missing('several machines need --address')),
    ),
    port: integer('--port', values.port, PORTS) ?? (alone ? undefined : DEFAULT_PORT),
    shareGpu: values['share-gpu'] ?? false,
    timeoutMs: integer('--timeout-ms', values['timeout-ms'], integersIn(1, 2 ** 40)),
    graceMs: integer('--grace-ms', values['grace-ms'], integersIn(0, LONGEST_TIMER_MS)) ?? DEFAULT_GRACE_MS,
    command: [findScript(script), ...rest.slice(1)],
  };
}
