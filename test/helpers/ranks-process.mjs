// One rank of a test: a real process that runs the functions it is sent.
import { fork } from 'node:child_process';
import { randomInt } from 'node:crypto';
import { once } from 'node:events';
import { createServer } from 'node:net';
import { fileURLToPath } from 'node:url';
import { PATIENCE_MS } from './patience.mjs';

export const fixturePath = (name) => fileURLToPath(new URL(`../fixtures/distributed/${name}`, import.meta.url));

export function withinPatience(promise, describe) {
  return new Promise((resolve, reject) => {
    const timer = setTimeout(() => reject(new Error(`gave up waiting for ${describe()}`)), PATIENCE_MS);
    promise.then(resolve, reject).finally(() => clearTimeout(timer));
  });
}

/** Resolves to a server on loopback that holds the port. */
export async function holdPort(port) {
  const server = createServer((socket) => socket.destroy()).listen(port, '127.0.0.1');
  await once(server, 'listening');
  return server;
}

/** The next port is free too, for torchrun. Both lie below the range that the system hands to NCCL and to clients. */
export async function freePort() {
  for (;;) {
    const port = 2 * randomInt(6000, 14000);
    const held = await Promise.allSettled([port, port + 1].map(holdPort));
    await Promise.all(held.map(({ value }) => value && once(value.close(), 'close')));
    const refusal = held.find(({ reason }) => reason)?.reason;
    if (!refusal) return port;
    if (refusal.code !== 'EADDRINUSE') throw refusal;
  }
}

/** This process's environment, without what a launcher around the tests may have set. */
export function cleanEnvironment() {
  const inherited =
    /^((LOCAL_)?(RANK|WORLD_SIZE)|(MASTER|TORCHELASTIC|SLURM|OMPI|PMI|PMIX|MPI)_.*|WARPSTEP_(TOKEN|TIMEOUT_MS|DEVICE))$/;
  return Object.fromEntries(Object.entries(process.env).filter(([name]) => !inherited.test(name)));
}

export class RankProcess {
  output = '';
  #child;
  #exit;
  #requests = new Map();
  #requestCount = 0;

  constructor(rank, worldSize, device) {
    this.rank = rank;
    const oneGpu = { NCCL_HOSTID: `test-rank-${rank}`, NCCL_SOCKET_IFNAME: 'lo', NCCL_IB_DISABLE: '1' };
    this.#child = fork(fixturePath('rank.mjs'), [rank, worldSize, device].map(String), {
      env: { ...cleanEnvironment(), WARPSTEP_DEVICE: device, ...(device !== 'cpu' && oneGpu) },
      execArgv: [],
      serialization: 'advanced',
      stdio: ['ignore', 'pipe', 'pipe', 'ipc'],
    });
    for (const stream of [this.#child.stdout, this.#child.stderr]) stream.on('data', (text) => (this.output += text));
    this.#child.on('message', ({ id, ...reply }) => this.#requests.get(id)(reply));
    this.#exit = once(this.#child, 'exit');
    this.ready = this.#reply(0, 'its start');
  }

  get alive() {
    return this.#child.exitCode === null && this.#child.signalCode === null;
  }

  async #reply(id, what) {
    const answered = new Promise((resolve) => this.#requests.set(id, resolve));
    const describe = () => `rank ${this.rank}, in ${what}\n${this.output}`;
    const { value, error, ended } = await withinPatience(
      Promise.race([answered, this.#exit.then(([code, signal]) => ({ ended: String(signal ?? code) }))]),
      describe,
    );
    if (ended) throw new Error(`the process ended (${ended}): ${describe()}`);
    if (error) throw Object.assign(new Error(`rank ${this.rank}: ${error.stack}`), { remote: error });
    return value;
  }

  /**
   * Runs `action(context, argument)` in the rank. It travels as source text, so it sees none of the variables around
   * it. The context (see rank.mjs) lasts as long as the process, and actions may add to it.
   */
  run(action, argument) {
    const id = ++this.#requestCount;
    this.#child.send({ id, source: String(action), argument }, () => undefined);
    return this.#reply(id, String(action));
  }

  /** Resolves to the { name, code, message } that the action throws, or undefined if it throws nothing. */
  errorOf(action, argument) {
    return this.run(action, argument).then(
      () => undefined,
      (error) => error.remote ?? Promise.reject(error),
    );
  }

  signal(name) {
    this.#child.kill(name);
  }

  /** Resolves to the exit code, or the name of the signal. */
  async exited() {
    const [code, signal] = await withinPatience(this.#exit, () => `the exit of rank ${this.rank}\n${this.output}`);
    return signal ?? code;
  }

  kill() {
    this.signal('SIGKILL');
    return this.exited();
  }

  /** Leaves the process nothing to wait for, as at the end of a script. */
  finish() {
    this.#child.disconnect();
    return this.exited();
  }
}
