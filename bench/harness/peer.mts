// Drives bench/peer/main.py. Workers compile side by side; then one at a time measures, while the others sit idle.
import { spawn } from 'node:child_process';
import { availableParallelism } from 'node:os';
import { createInterface } from 'node:readline';
import { fileURLToPath } from 'node:url';
import { messageOf } from './measure.mjs';
import type { Spec } from '../workloads/index.mjs';
import type { Pace } from './timing.mjs';

export interface Variant {
  name: string;
  calledUs?: number;
  replayedUs?: number;
  extraBytes?: number;
  error?: string;
}
export interface PeerResult {
  version?: string;
  variants: Variant[];
  error?: string;
}

const SCRIPT = fileURLToPath(new URL('../peer/main.py', import.meta.url));
const COMPILE_LIMIT_MS = 150_000;
const MEASURE_LIMIT_MS = 60_000;

/** One Python process, which answers each line of JSON with another. */
class Worker {
  #child;
  #answers;
  #log = '';
  ended = false;
  readonly closed: Promise<unknown>;

  constructor(python: string, device: string) {
    this.#child = spawn(python, [SCRIPT, device]);
    this.#answers = createInterface({ input: this.#child.stdout })[Symbol.asyncIterator]();
    this.#child.stderr.on('data', (text: Buffer) => {
      this.#log = (this.#log + text.toString()).slice(-2000);
    });
    this.#child.on('error', (error) => (this.#log = error.message));
    // A worker that has gone shows as a missing answer, with the end of its stderr.
    this.#child.stdin.on('error', () => undefined);
    this.closed = new Promise((resolve) => this.#child.on('close', resolve));
  }

  async ask(request: object, limitMs: number): Promise<PeerResult> {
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
    const result: unknown = JSON.parse(answer.value);
    return result as PeerResult;
  }

  close() {
    this.#child.stdin.end();
    return this.closed;
  }
}

/** Whether torch.compile can beat PyTorch's own kernels. A plain cast is at the floor, and the optimizers are fused. */
const gainsByCompiling = (spec: Spec) =>
  spec.op === 'copy' ? spec.permute !== undefined : spec.op !== 'adam' && spec.op !== 'upload';

/** One result for each spec. */
export async function measurePeer(
  specs: Spec[],
  { python, device, pace }: { python: string; device: string; pace: Pace },
): Promise<PeerResult[]> {
  const toCompile = specs.filter(gainsByCompiling);
  const count = Math.min(toCompile.length, Math.max(1, availableParallelism() - 1));
  // The last worker takes what is not compiled.
  const workers = Array.from({ length: count + 1 }, () => new Worker(python, device));
  const slotOf = (spec: Spec) => (toCompile.includes(spec) ? toCompile.indexOf(spec) % count : count);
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
