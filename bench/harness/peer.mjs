// Drives bench/peer/main.py. Workers compile side by side; then one at a time measures, while the others sit idle.
import { spawn } from 'node:child_process';
import { availableParallelism } from 'node:os';
import { createInterface } from 'node:readline';
import { fileURLToPath } from 'node:url';
import { messageOf } from './measure.mjs';

/** @typedef {import('../workloads/index.mjs').Spec} Spec */
/** @typedef {import('./timing.mjs').Pace} Pace */
/** @typedef {{ name: string, calledUs?: number, replayedUs?: number, extraBytes?: number, error?: string }} Variant */
/** @typedef {{ version?: string, variants: Variant[], error?: string }} PeerResult */

const SCRIPT = fileURLToPath(new URL('../peer/main.py', import.meta.url));
const COMPILE_LIMIT_MS = 150_000;
const MEASURE_LIMIT_MS = 60_000;

/** One Python process, which answers each line of JSON with another. */
class Worker {
  #child;
  #answers;
  #log = '';
  ended = false;

  /** @param {string} python @param {string} device */
  constructor(python, device) {
    this.#child = spawn(python, [SCRIPT, device]);
    this.#answers = createInterface({ input: this.#child.stdout })[Symbol.asyncIterator]();
    this.#child.stderr.on('data', (/** @type {Buffer} */ text) => {
      this.#log = (this.#log + text.toString()).slice(-2000);
    });
    this.#child.on('error', (error) => (this.#log = error.message));
    // A worker that has gone shows as a missing answer, with its last words.
    this.#child.stdin.on('error', () => undefined);
    this.closed = new Promise((resolve) => this.#child.on('close', resolve));
  }

  /** @type {(request: object, limitMs: number) => Promise<PeerResult>} */
  async ask(request, limitMs) {
    const timer = setTimeout(() => {
      this.#log = `no answer in ${limitMs / 1000} s`;
      this.#child.kill('SIGKILL');
    }, limitMs);
    this.#child.stdin.write(`${JSON.stringify(request)}\n`);
    const answer = await this.#answers.next();
    clearTimeout(timer);
    if (answer.done) {
      this.ended = true;
      await this.closed;
      return { variants: [], error: `the PyTorch peer ended: ${this.#log.trim().split('\n').at(-1) ?? ''}` };
    }
    /** @type {unknown} */
    const result = JSON.parse(answer.value);
    return /** @type {PeerResult} */ (result);
  }

  close() {
    this.#child.stdin.end();
    return this.closed;
  }
}

/**
 * Whether torch.compile can beat PyTorch's own kernels. A plain cast is at the floor, and the optimizers are fused.
 * @param {Spec} spec
 */
const gainsByCompiling = (spec) =>
  spec.op === 'copy' ? spec.permute !== undefined : spec.op !== 'adam' && spec.op !== 'upload';

/**
 * One result for each spec.
 * @type {(specs: Spec[], options: { python: string, device: string, pace: Pace }) => Promise<PeerResult[]>}
 */
export async function measurePeer(specs, { python, device, pace }) {
  const toCompile = specs.filter(gainsByCompiling);
  const count = Math.min(toCompile.length, Math.max(1, availableParallelism() - 1));
  // The last worker takes what is not compiled.
  const workers = Array.from({ length: count + 1 }, () => new Worker(python, device));
  const slotOf = (/** @type {Spec} */ spec) => (toCompile.includes(spec) ? toCompile.indexOf(spec) % count : count);
  try {
    const started = await Promise.all(
      workers.map((worker, slot) => {
        const compile = toCompile.filter((spec) => slotOf(spec) === slot);
        return worker.ask({ compile }, COMPILE_LIMIT_MS * Math.max(1, compile.length));
      }),
    );
    if (workers[count].ended)
      throw new Error(`${started[count].error ?? ''}; name another Python with --python, or pass --no-peer`);
    const results = [];
    for (const spec of specs) {
      const slot = slotOf(spec);
      if (workers[slot].ended) workers[slot] = new Worker(python, device);
      results.push(await workers[slot].ask({ measure: spec, pace }, MEASURE_LIMIT_MS));
    }
    return results;
  } catch (error) {
    return specs.map(() => ({ variants: [], error: messageOf(error) }));
  } finally {
    await Promise.all(workers.map((worker) => worker.close()));
  }
}
