// What each rank finds in its environment; lib/distributed/rendezvous.ts reads it.
import { randomBytes } from 'node:crypto';
import { invalid } from '../../runtime/errors.js';
import { OP, type RunOptions } from './options.js';
import { freePort } from './port.js';

// The token travels in the environment alone, since any user can read a command line.
function token(nnodes: number): string {
  if (process.env.WARPSTEP_TOKEN) return process.env.WARPSTEP_TOKEN;
  if (nnodes === 1) return randomBytes(32).toString('hex');
  throw invalid(OP, 'several machines need the same secret in WARPSTEP_TOKEN; `openssl rand -hex 32` makes one');
}

/** NCCL refuses two ranks on one GPU unless it takes them for separate hosts, which then talk over sockets. */
function sharedGpu(rank: number, nnodes: number): NodeJS.ProcessEnv {
  const chosen = process.env.WARPSTEP_DEVICE;
  return {
    WARPSTEP_DEVICE: chosen?.startsWith('cuda:') ? chosen : 'cuda:0',
    NCCL_HOSTID: `warpstep-rank-${rank}`,
    NCCL_IB_DISABLE: '1',
    ...(nnodes === 1 && { NCCL_SOCKET_IFNAME: 'lo' }),
  };
}

/** By rank, for the ranks of this machine. */
export async function rankEnvironments(options: RunOptions): Promise<Map<number, NodeJS.ProcessEnv>> {
  const { nproc, nnodes, nodeRank, address, port, timeoutMs, shareGpu } = options;
  const common = {
    ...process.env,
    // Left in, it would make the ranks follow torchrun's rules for the address and port.
    TORCHELASTIC_RUN_ID: undefined,
    WORLD_SIZE: String(nproc * nnodes),
    LOCAL_WORLD_SIZE: String(nproc),
    WARPSTEP_TOKEN: token(nnodes),
    MASTER_ADDR: address,
    MASTER_PORT: String(port ?? (await freePort(address))),
    ...(timeoutMs !== undefined && { WARPSTEP_TIMEOUT_MS: String(timeoutMs) }),
  };
  return new Map(
    Array.from({ length: nproc }, (_, localRank) => {
      const rank = nodeRank * nproc + localRank;
      const own = { RANK: String(rank), LOCAL_RANK: String(localRank) };
      return [rank, { ...common, ...own, ...(shareGpu && sharedGpu(rank, nnodes)) }];
    }),
  );
}
