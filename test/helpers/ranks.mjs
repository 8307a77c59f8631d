// Tests that span several processes. On a GPU they are NCCL ranks that share it.
import { randomUUID } from 'node:crypto';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { cpuTest, gpuTest } from './devices.mjs';
import { PATIENCE_MS } from './patience.mjs';
import { freePort, RankProcess } from './ranks-process.mjs';
import test from './test.mjs';

export const ALL_SIZES = { cpu: [2, 3, 4], gpu: [2, 3] };

export class World {
  ranks = [];
  joined = false;

  constructor(size, device) {
    this.size = size;
    this.device = device;
    /** For tests that wait it out. On a shared GPU or under a sanitizer, ranks need longer to stay in step. */
    this.shortTimeoutMs = device === 'cpu' && !process.env.WARPSTEP_SANITIZE ? 2000 : 5000;
  }

  /** Starts a process for each rank that has none. */
  async start() {
    for (let rank = 0; rank < this.size; rank++) {
      if (this.ranks[rank]?.alive) continue;
      this.ranks[rank] = new RankProcess(rank, this.size, this.device);
      this.joined = false;
    }
    await Promise.all(this.ranks.map(({ ready }) => ready));
  }

  /** Runs an action on every rank at once; see RankProcess.run. */
  run(action, argument) {
    return Promise.all(this.ranks.map((rank) => rank.run(action, argument)));
  }

  without(absent) {
    return this.ranks.filter(({ rank }) => rank !== absent);
  }

  /** Options for a new rendezvous, which `context.join` takes. */
  async invitation(options) {
    return { port: await freePort(), token: randomUUID(), timeoutMs: PATIENCE_MS / 2, ...options };
  }

  /** Makes a new `context.group` on every rank. */
  async join(options) {
    await this.run(({ leave }) => leave());
    await this.run(({ join }, invitation) => join(invitation), await this.invitation(options));
    this.joined = true;
  }

  async stop() {
    await Promise.all(this.ranks.map((rank) => rank.kill()));
  }
}

let current;

async function inWorld(t, size, device, body) {
  if (current?.size !== size || current.device !== device) {
    await current?.stop();
    current = new World(size, device);
  }
  let finished = false;
  try {
    await current.start();
    await body(t, current);
    finished = true;
  } finally {
    if (!finished || !t.passed) {
      for (const { rank, output } of current.ranks) if (output) t.log(`output of rank ${rank}:\n${output}`);
      await current.stop();
    }
  }
}

/**
 * Declares each of `bodies`, { title: (t, world) => ... }, for each world size and device. NCCL ranks are slow to
 * start, so a test takes over the processes that the one before left running, if that one passed.
 */
export function rankTests({ cpu = [], gpu = [] }, bodies) {
  const declareAll = (declare, sizes) => {
    for (const size of sizes) {
      for (const [title, body] of Object.entries(bodies))
        declare(`${size} ranks: ${title}`, (t, device) => inWorld(t, size, device, body));
    }
  };
  declareAll(cpuTest, cpu);
  declareAll(gpuTest, gpu);
  test.after.always(() => current?.stop());
}

/**
 * Declares a test for each check that a module in test/fixtures/distributed/checks exports. Every rank runs the check,
 * all in one group. What it returns must be the same on all of them.
 */
export async function rankChecks(name, sizes = ALL_SIZES) {
  const url = new URL(`../fixtures/distributed/checks/${name}.mjs`, import.meta.url).href;
  const bodyFor = (title) => async (t, world) => {
    if (!world.joined) await world.join();
    const reports = await world.run(({ runCheck }, check) => runCheck(check), { url, title });
    for (const [rank, { assertions, problems, value }] of reports.entries()) {
      t.deepEqual(problems, [], `rank ${rank}`);
      t.true(assertions > 0, `rank ${rank} asserted nothing`);
      t.deepEqual(value, reports[0].value, `rank ${rank} disagrees with rank 0`);
    }
  };
  const titles = Object.keys((await import(url)).default);
  rankTests(sizes, Object.fromEntries(titles.map((title) => [title, bodyFor(title)])));
}

/** `action` throws a WarpstepError on each of `ranks`. Options: code (one or several), message (RegExps), argument. */
export async function assertRanksFail(t, ranks, action, { code, message = [], argument }) {
  const errors = await Promise.all(ranks.map((rank) => rank.errorOf(action, argument)));
  for (const [i, error] of errors.entries()) {
    const label = `rank ${ranks[i].rank} threw ${error ? `${error.code}: ${error.stack}` : 'nothing'}`;
    t.true(error?.name === 'WarpstepError' && [code].flat().includes(error.code), `expected ${code}, but ${label}`);
    for (const pattern of [message].flat()) t.regex(error.message, pattern, label);
  }
}

/** Matches a message that names the rank, alone or in a list. */
export const naming = (rank) => new RegExp(`\\branks? (\\d+(, | and ))*${rank}\\b`);

export function scratchFolder(t) {
  const folder = mkdtempSync(join(tmpdir(), 'warpstep-ranks-'));
  t.teardown(() => rmSync(folder, { recursive: true, force: true }));
  return folder;
}
