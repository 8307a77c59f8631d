// Works out where and how a group meets.
import { createHash } from 'node:crypto';
import { lookup } from 'node:dns/promises';
import { BlockList, isIP, isIPv6 } from 'node:net';
import { expectNumber, expectText, integersIn, type Range } from '../runtime/arguments.js';
import type { Device } from '../runtime/device.js';
import { invalid, messageOf, show, unexpected } from '../runtime/errors.js';

export interface ProcessGroupOptions {
  /** RANK */
  rank?: number;
  /** WORLD_SIZE */
  worldSize?: number;
  /** Where rank 0 listens: MASTER_ADDR, else 127.0.0.1. Anything but loopback needs a token. */
  address?: string;
  /** MASTER_PORT, else 29500 */
  port?: number;
  /** A secret that all ranks share: WARPSTEP_TOKEN */
  token?: string;
  /** The default device, which is the GPU that LOCAL_RANK names. */
  device?: Device;
  /** How long to wait for a rank: WARPSTEP_TIMEOUT_MS, else 10 minutes. */
  timeoutMs?: number;
  /** The path of libnccl.so.2: WARPSTEP_NCCL, else wherever the system finds it. */
  ncclPath?: string;
}

export const GROUP_OPTIONS = ['rank', 'worldSize', 'address', 'port', 'token', 'device', 'timeoutMs', 'ncclPath'];
export const WORLD_SIZES = integersIn(1, 1024);
export const PORTS = integersIn(1, 65535);
export const DEFAULT_PORT = 29500;
const OP = 'initProcessGroup';

export interface Rendezvous {
  rank: number;
  worldSize: number;
  /** Numeric. */
  address: string;
  port: number;
  key: Uint8Array;
  timeoutMs: number;
  ncclPath: string;
}

const loopback = new BlockList();
loopback.addSubnet('127.0.0.0', 8);
loopback.addAddress('::1', 'ipv6');

function isLoopback(address: string): boolean {
  return loopback.check(address, isIPv6(address) ? 'ipv6' : 'ipv4');
}

/** An empty variable counts as unset. */
function variable(name: string): string | undefined {
  return process.env[name] === '' ? undefined : process.env[name];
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

export async function planRendezvous(options: ProcessGroupOptions): Promise<Rendezvous> {
  const worldSize = integer('worldSize', options.worldSize, 'WORLD_SIZE', WORLD_SIZES, 1);
  const rank =
    worldSize === 1 && options.worldSize === 1 && options.rank === undefined
      ? 0
      : integer('rank', options.rank, 'RANK', integersIn(0, worldSize - 1), worldSize === 1 ? 0 : undefined);
  const timeoutMs = integer('timeoutMs', options.timeoutMs, 'WARPSTEP_TIMEOUT_MS', integersIn(1, 2 ** 40), 600_000);

  // torchrun's own store holds MASTER_PORT, and on one machine its MASTER_ADDR is a host name that loopback can replace.
  const underTorchrun = variable('TORCHELASTIC_RUN_ID') !== undefined;
  const oneMachine = underTorchrun && variable('LOCAL_WORLD_SIZE') === variable('WORLD_SIZE');
  const port =
    integer('port', options.port, 'MASTER_PORT', PORTS, DEFAULT_PORT) +
    Number(underTorchrun && options.port === undefined);
  const host = expectText(
    OP,
    'address',
    options.address ?? (oneMachine ? undefined : variable('MASTER_ADDR')) ?? '127.0.0.1',
  );

  const token = options.token ?? variable('WARPSTEP_TOKEN') ?? '';
  if (typeof token !== 'string') throw unexpected(OP, 'the type of token', 'string', typeof token);
  const address = worldSize === 1 ? '127.0.0.1' : await resolveAddress(host);
  if (address === '0.0.0.0' || address === '::')
    throw unexpected(OP, 'address', 'the one at which the other ranks reach rank 0', host);
  // Debian and Ubuntu resolve a machine's own name to loopback, where no other machine could reach it.
  const spansMachines = Number(variable('LOCAL_WORLD_SIZE')) < worldSize;
  if (spansMachines && isLoopback(address) && !isIP(host) && host !== 'localhost') {
    throw invalid(
      OP,
      `the address ${show(host)} resolves to ${address} here, which other machines cannot reach; give its IP address`,
    );
  }
  if (token === '' && !isLoopback(address)) {
    throw invalid(
      OP,
      `the address ${show(host)} is not loopback, so it needs a token: set WARPSTEP_TOKEN to the same secret on every rank`,
    );
  }
  const ncclPath = options.ncclPath === undefined ? '' : expectText(OP, 'ncclPath', options.ncclPath);
  return { rank, worldSize, address, port, key: createHash('sha256').update(token).digest(), timeoutMs, ncclPath };
}
