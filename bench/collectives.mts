// Times all-gather, all-reduce and reduce-scatter by size, on every rank of `warpstep run --nproc N`.
import * as ws from 'warpstep';
import { describeRun, numberOption, parseCommand, runCommand, select, writeJson } from './harness/command.mjs';
import { figure, printTables } from './harness/format.mjs';
import { timeBatches } from './harness/timing.mjs';
import { expectValues, readElements, sampleIndices, withTensors } from './workloads/check.mjs';

const USAGE = `Usage: npx warpstep run --nproc N bench/collectives.mjs [PATTERN...] [options]
Sizes are of the whole float32 tensor. Algorithm bandwidth is size over time; bus bandwidth is what each link carries.
  PATTERN        only the collectives whose name matches this regular expression
  --max-mib N    the largest size (1024 on GPUs, 16 on the CPU)`;

const SMALLEST_BYTES = 1024;
const BATCHES = 7;

/**
 * Before a call, `whole` and `part` on rank r hold r + 1 everywhere. `expected` gives the result from the rank that
 * owns an element. `ringPasses` is how often the data goes round a ring, as in nccl-tests' bus bandwidth.
 */
export interface Buffers {
  group: ws.ProcessGroup;
  whole: ws.Tensor;
  part: ws.Tensor;
}
export interface Collective {
  name: string;
  ringPasses: number;
  run: (buffers: Buffers) => ws.Tensor;
  expected: (owner: number, ranks: number) => number;
}

const COLLECTIVES: Collective[] = [
  {
    name: 'all-gather',
    ringPasses: 1,
    run: ({ group, whole, part }) => group.allGather(part, { out: whole }),
    expected: (owner) => owner + 1,
  },
  {
    name: 'all-reduce',
    ringPasses: 2,
    // A repeated sum in place would overflow.
    run({ group, whole }) {
      group.allReduce(whole, { op: 'mean' });
      return whole;
    },
    expected: (_, ranks) => (ranks + 1) / 2,
  },
  {
    name: 'reduce-scatter',
    ringPasses: 1,
    run: ({ group, whole, part }) => group.reduceScatter(whole, { out: part }),
    expected: (_, ranks) => (ranks * (ranks + 1)) / 2,
  },
];

/** The slowest rank's microseconds per call. Every rank must make the same calls, so their number is not set by a clock. */
async function timeTogether(group: ws.ProcessGroup, run: () => void, calls: number): Promise<number> {
  await timeBatches(run, calls, 1);
  await group.barrier();
  const own = await timeBatches(run, calls, BATCHES);
  return withTensors(
    () => ({ us: ws.full([], own, { dtype: 'float64' }) }),
    ({ us }) => {
      group.allReduce(us, { op: 'max' });
      return us.item();
    },
  );
}

function measure(
  group: ws.ProcessGroup,
  { name, ringPasses, run, expected }: Collective,
  roughBytes: number,
): Promise<Record<string, number>> {
  const { rank, worldSize } = group;
  const share = Math.ceil(roughBytes / 4 / worldSize);
  const bytes = 4 * share * worldSize;
  return withTensors(
    () => ({ whole: ws.full([share * worldSize], rank + 1), part: ws.full([share], rank + 1) }),
    async (tensors) => {
      const buffers = { group, ...tensors };
      const call = () => run(buffers);
      const result = call();
      const at = sampleIndices(result.size, 256);
      const values = at.map((i) => expected(Math.floor(i / share), worldSize));
      // A mean rounds once for each rank.
      expectValues(name, await readElements(result, at), values, (value) => value * worldSize * 2 ** -23);

      const calls = bytes > 2 ** 22 ? 2 : 10;
      const calledUs = await timeTogether(group, call, calls);
      const graph = ws.Graph.capture(call);
      const replayedUs = await timeTogether(
        group,
        () => {
          graph.replay();
        },
        calls,
      ).finally(() => {
        graph.dispose();
      });
      const algorithmBandwidth = (bytes / calledUs) * 1e6;
      const busBandwidth = (algorithmBandwidth * ringPasses * (worldSize - 1)) / worldSize;
      return { bytes, calledUs, replayedUs, algorithmBandwidth, busBandwidth };
    },
  );
}

await runCommand(async () => {
  const { values: options, positionals } = parseCommand(USAGE, { 'max-mib': { type: 'string' } });
  const collectives = select(COLLECTIVES, positionals);
  const usualMiB = options.smoke ? 1 / 256 : ws.defaultDevice() === 'cpu' ? 16 : 1024;
  const largest = (numberOption('--max-mib', options['max-mib'], 0.001) ?? usualMiB) * 2 ** 20;

  const group = await ws.initProcessGroup();
  const rows = [];
  for (const collective of collectives) {
    for (let bytes = SMALLEST_BYTES; bytes <= largest; bytes *= 4)
      rows.push({ name: collective.name, figures: await measure(group, collective, bytes) });
  }
  await group.close();
  if (group.rank !== 0) return [];

  const run = { ...describeRun(options.smoke), worldSize: group.worldSize };
  writeJson(options.json, { run, collectives: rows.map(({ name, figures }) => ({ name, ...figures })) });
  console.log(`${group.worldSize} rank(s); rank 0 is on ${run.card}`);
  const cells = rows.map(({ name, figures: { bytes, calledUs, replayedUs, algorithmBandwidth, busBandwidth } }) => [
    name,
    String(bytes),
    ...[calledUs, replayedUs].map(figure),
    ...[algorithmBandwidth, busBandwidth].map((bandwidth) => (bandwidth / 1e9).toFixed(3)),
  ]);
  printTables([[['Collective', 'Bytes', 'Called µs', 'Replayed µs', 'Algorithm GB/s', 'Bus GB/s'], ...cells]]);
  return [];
});
