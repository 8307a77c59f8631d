// Works out where and how a group meets.
import { createHash } from 'node:crypto';
import { lookup } from 'node:dns/promises';
import { BlockList, isIP, isIPv6 } from 'node:net';
import { expectNumber, expectText, integersIn, type Range } from '../runtime/arguments.js';
import type { Device } from '../runtime/device.js';
import { invalid, messageOf, show, unexpected } from '../runtime/errors.js';
import { type Scheduler, scheduler, variable, worldSizeVariable } from '../runtime/launcher.js';

export interface ProcessGroupOptions {
  /**
   * This process's number in the group, from 0.
   * @defaultValue RANK, else what srun or mpirun says
   */
  rank?: number;
  /**
   * The number of processes.
   * @defaultValue WORLD_SIZE, else what srun or mpirun says, else 1
   */
  worldSize?: number;
  /**
   * Where rank 0 listens. Anything but loopback needs a token.
   * @defaultValue MASTER_ADDR, else 127.0.0.1
   */
  address?: string;
  /**
   * The port on which rank 0 listens.
   * @defaultValue MASTER_PORT, else one chosen by the id of srun's or mpirun's job, else 29500
   */
  port?: number;
  /**
   * A secret that all ranks share.
   * @defaultValue WARPSTEP_TOKEN
   */
  token?: string;
  /**
   * The device whose tensors the group moves.
   * @defaultValue the default device, which is this rank's GPU
   */
  device?: Device;
  /**
   * How long to wait for another rank.
   * @defaultValue WARPSTEP_TIMEOUT_MS, else 10 minutes
   */
  timeoutMs?: number;
  /**
   * The path of libnccl.so.2.
   * @defaultValue WARPSTEP_NCCL, else the first copy found
   */
  ncclPath?: string;
}

export const GROUP_OPTIONS = ['rank', 'worldSize', 'address', 'port', 'token', 'device', 'timeoutMs', 'ncclPath'];
export const WORLD_SIZES = integersIn(1, 1024);
export const PORTS = integersIn(1, 65535);
export const DEFAULT_PORT = 29500;
// Below the ports that Linux hands out.
const JOB_PORTS = { lowest: 20000, count: 9000 };
const OP = 'initProcessGroup';

export interface Rendezvous {
  rank: number;
  worldSize: number;
  /** Numeric. */
  address: string;
  port: number;
  token: string;
  timeoutMs: number;
  ncclPath: string;
}

const loopback = new BlockList();
loopback.addSubnet('127.0.0.0', 8);
loopback.addAddress('::1', 'ipv6');

function isLoopback(address: string): boolean {
  return loopback.check(address, isIPv6(address) ? 'ipv6' : 'ipv4');
}

function integer(option: string, given: unknown, name: string, range: Range, fallback?: number): number {
  const text = variable(name);
  if (given !== undefined || text === undefined)
    return expectNumber(OP, `${option} (or ${name})`, given, range, fallback);
  return expectNumber(OP, name, /^\s*\d+\s*$/.test(text) ? Number(text) : text, range);
}

async function resolveAddress(host: string): Promise<string> {
  // Ranks must all pick the same one of a name's addresses.
  const found = await lookup(host, { all: true }).catch((error: unknown) => {
    throw invalid(OP, `the address ${show(host)} does not resolve: ${messageOf(error)}`);
  });
  return found.sort((a, b) => a.family - b.family || a.address.localeCompare(b.address))[0].address;
}

/** srun or mpirun, if it is what numbers the ranks. */
function numberedBy(options: ProcessGroupOptions, worldSize: number): Scheduler | undefined {
  const found = worldSize > 1 && options.rank === undefined && variable('RANK') === undefined ? scheduler() : undefined;
  return Number(variable(found?.worldSize)) === worldSize ? found : undefined;
}

/** Empty if there is none. */
function jobId(numbering: Scheduler | undefined): string {
  return numbering?.job.flatMap((name) => variable(name) ?? []).join('.') ?? '';
}

/** Jobs that share a machine must not meet on one port. */
function defaultPort(job: string): number {
  if (job === '') return DEFAULT_PORT;
  return JOB_PORTS.lowest + (createHash('sha256').update(job).digest().readUInt32LE() % JOB_PORTS.count);
}

/** torchrun's own store holds MASTER_PORT, and on one machine its MASTER_ADDR is a name that loopback can replace. */
const isUnderTorchrun = () => variable('TORCHELASTIC_RUN_ID') !== undefined;

/** Undefined if the launcher does not say. */
function spansMachines(numbering: Scheduler | undefined, worldSize: number): boolean | undefined {
  const machines = variable(numbering?.machines);
  if (machines !== undefined) return Number(machines) > 1;
  const local = variable(numbering ? numbering.localWorldSize : 'LOCAL_WORLD_SIZE');
  return local === undefined ? undefined : Number(local) < worldSize;
}

async function meetingAddress(
  given: unknown,
  numbering: Scheduler | undefined,
  worldSize: number,
  hasToken: boolean,
): Promise<string> {
  const spans = spansMachines(numbering, worldSize);
  const named = given ?? (isUnderTorchrun() && spans === false ? undefined : variable('MASTER_ADDR'));
  if (named === undefined && numbering && spans !== false) {
    throw invalid(
      OP,
      `${numbering.name} started ${worldSize} ranks, and does not say where rank 0 is: set MASTER_ADDR to the address of its machine, and WARPSTEP_TOKEN to the same secret on every rank`,
    );
  }
  const host = expectText(OP, 'address', named ?? '127.0.0.1');
  if (worldSize === 1) return '127.0.0.1';
  const address = await resolveAddress(host);
  if (address === '0.0.0.0' || address === '::')
    throw unexpected(OP, 'address', 'the one at which the other ranks reach rank 0', host);
  // Debian and Ubuntu resolve a machine's own name to loopback, where no other machine could reach it.
  if (spans && isLoopback(address) && !isIP(host) && host !== 'localhost') {
    throw invalid(
      OP,
      `the address ${show(host)} resolves to ${address} here, which other machines cannot reach; give its IP address`,
    );
  }
  if (!hasToken && !isLoopback(address)) {
    throw invalid(
      OP,
      `the address ${show(host)} is not loopback, so it needs a token: set WARPSTEP_TOKEN to the same secret on every rank`,
    );
  }
  return address;
}

export async function planRendezvous(options: ProcessGroupOptions): Promise<Rendezvous> {
  const worldSize = integer('worldSize', options.worldSize, worldSizeVariable(), WORLD_SIZES, 1);
  const numbering = numberedBy(options, worldSize);
  const rank =
    options.worldSize === 1 && options.rank === undefined
      ? 0
      : integer(
          'rank',
          options.rank,
          numbering?.rank ?? 'RANK',
          integersIn(0, worldSize - 1),
          worldSize === 1 ? 0 : undefined,
        );
  const timeoutMs = integer('timeoutMs', options.timeoutMs, 'WARPSTEP_TIMEOUT_MS', integersIn(1, 2 ** 40), 600_000);
  const job = jobId(numbering);
  const port =
    integer('port', options.port, 'MASTER_PORT', PORTS, defaultPort(job)) +
    Number(isUnderTorchrun() && options.port === undefined);
  const token = options.token ?? variable('WARPSTEP_TOKEN') ?? '';
  if (typeof token !== 'string') throw unexpected(OP, 'the type of token', 'string', typeof token);
  const ncclPath = options.ncclPath === undefined ? '' : expectText(OP, 'ncclPath', options.ncclPath);
  const address = await meetingAddress(options.address, numbering, worldSize, token !== '');
  // A job's id is no secret, but it keeps two jobs on one machine from taking each other's ranks.
  return { rank, worldSize, address, port, token: token || job, timeoutMs, ncclPath };
}
