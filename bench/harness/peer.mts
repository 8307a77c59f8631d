// Drives bench/peer/main.py. Workers compile side by side; then one at a time measures, while the others sit idle.
import { spawn } from 'node:child_process';
import { availableParallelism } from 'node:os';
import { createInterface } from 'node:readline';
import { fileURLToPath } from 'node:url';
import type { Spec, StepSpec } from '../workloads/index.mjs';
import type { Pace } from './timing.mjs';

/** One way to write a workload in PyTorch. */
export interface Variant {
  name: string;
  calledUs?: number;
  replayedUs?: number;
  /** The peak of one call beyond its inputs and state. */
  extraBytes?: number;
  /** The peak of one call, with all that the process holds. */
  peakBytes?: number;
  error?: string;
}

export interface PeerResult {
  version?: string;
  variants: Variant[];
  error?: string;
}

type PeerSpec = Spec | StepSpec;

const SCRIPT = fileURLToPath(new URL('../peer/main.py', import.meta.url));
const COMPILE_LIMIT_MS = 400_000;
const CLOSE_LIMIT_MS = 10_000;
const MEASURE_LIMIT_MS = 120_000;
// A whole model compiles to hundreds of kernels.
const STEP_COMPILE_THREADS = Math.max(1, Math.min(6, availableParallelism() >> 1));

export const bestBy = (variants: Variant[], key: 'calledUs' | 'replayedUs' | 'extraBytes'): Variant | undefined =>
  variants
    .filter((variant) => variant[key] !== undefined)
    .sort((a, b) => Number(a[key]) - Number(b[key]))
    .at(0);

export const errorOf = ({ error, variants }: PeerResult) => error ?? variants.find((one) => one.error)?.error;

/** One Python process, which answers each line of JSON with another. */
export class PeerWorker {
  readonly #child;
  readonly #answers;
  readonly #closed: Promise<unknown>;
  #log = '';
  ended = false;

  constructor(python: string, device: string, compileThreads = 1) {
    const env = { TORCHINDUCTOR_COMPILE_THREADS: String(compileThreads), ...process.env };
    this.#child = spawn(python, [SCRIPT, device], { env });
    this.#answers = createInterface({ input: this.#child.stdout })[Symbol.asyncIterator]();
    this.#child.stderr.on('data', (text: Buffer) => {
      this.#log = (this.#log + text.toString()).slice(-2000);
    });
    this.#child.on('error', (error) => (this.#log = error.message));
    // A worker that has gone shows as a missing answer, with the end of its stderr.
    this.#child.stdin.on('error', () => undefined);
    this.#closed = new Promise((resolve) => this.#child.on('close', resolve));
  }

  async #ask(request: object, limitMs: number): Promise<PeerResult> {
    const timer = setTimeout(() => {
      this.#log = `no answer in ${limitMs / 1000} s`;
      this.#child.kill('SIGKILL');
    }, limitMs);
    this.#child.stdin.write(`${JSON.stringify(request)}\n`);
    const answer = await this.#answers.next();
    clearTimeout(timer);
    if (!answer.done) return JSON.parse(answer.value) as PeerResult;
    this.ended = true;
    await this.#closed;
    const reason = this.#log.trim().split('\n').at(-1) ?? '';
    const remedy = 'name another Python with --python, or pass --no-peer';
    return { variants: [], error: `the PyTorch peer ended: ${reason}; ${remedy}` };
  }

  /** The answer lists the variants that failed. */
  compile(specs: PeerSpec[]) {
    return this.#ask({ compile: specs }, COMPILE_LIMIT_MS * Math.max(1, specs.length));
  }

  measure(spec: PeerSpec, pace: Pace, { eagerOnly = false } = {}) {
    return this.#ask({ measure: spec, pace, eagerOnly }, MEASURE_LIMIT_MS);
  }

  async close() {
    this.#child.stdin.end();
    const timer = setTimeout(() => {
      this.#kill();
    }, CLOSE_LIMIT_MS);
    await this.#closed;
    clearTimeout(timer);
  }

  #kill() {
    this.#child.kill('SIGKILL');
    // Its compiler processes may hold the pipes open.
    this.#child.stdout.destroy();
    this.#child.stderr.destroy();
  }
}

/** Whether torch.compile can beat PyTorch's own kernels. A plain cast is at the floor, and the optimizers are fused. */
const gainsByCompiling = (spec: PeerSpec) =>
  spec.op === 'copy' ? spec.permute !== undefined : spec.op !== 'adam' && spec.op !== 'upload';

/** The specs of each worker. A whole step has a process to itself, so that its peak memory is its own. */
function shareOut(specs: PeerSpec[]): PeerSpec[][] {
  const steps = specs.filter(({ op }) => op === 'step');
  const compiled = specs.filter((spec) => spec.op !== 'step' && gainsByCompiling(spec));
  const count = Math.max(1, availableParallelism() - 1);
  return [
    ...steps.map((spec) => [spec]),
    ...Array.from({ length: count }, (_, worker) => compiled.filter((_, i) => i % count === worker)),
    specs.filter((spec) => !gainsByCompiling(spec)),
  ].filter(({ length }) => length > 0);
}

interface PeerOptions {
  python: string;
  device: string;
}

const startFor = ([spec]: PeerSpec[], { python, device }: PeerOptions) =>
  new PeerWorker(python, device, spec.op === 'step' ? STEP_COMPILE_THREADS : 1);

/** Fills PyTorch's cache of compiled code, and gives the failures. */
export async function compilePeer(specs: PeerSpec[], options: PeerOptions): Promise<string[]> {
  const answers = await Promise.all(
    shareOut(specs.filter(gainsByCompiling)).map((share) => {
      const worker = startFor(share, options);
      return worker.compile(share).finally(() => worker.close());
    }),
  );
  return answers.flatMap((answer) => errorOf(answer) ?? []);
}

/** Yields a result for each spec in turn. */
export async function* measurePeer(specs: PeerSpec[], pace: Pace, options: PeerOptions): AsyncGenerator<PeerResult> {
  const shares = shareOut(specs);
  const workers = shares.map((share) => startFor(share, options));
  try {
    const compiled = await Promise.all(workers.map((worker, i) => worker.compile(shares[i].filter(gainsByCompiling))));
    if (workers.every(({ ended }) => ended)) {
      yield* specs.map(() => compiled[0]);
      return;
    }
    for (const spec of specs) {
      const i = shares.findIndex((share) => share.includes(spec));
      if (workers[i].ended) workers[i] = startFor(shares[i], options);
      yield await workers[i].measure(spec, pace);
    }
  } finally {
    await Promise.all(workers.map((worker) => worker.close()));
  }
}
