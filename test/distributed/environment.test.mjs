// Groups that are described by the environment: no launcher at all, ours, torchrun, srun and mpirun.
import { existsSync } from 'node:fs';
import { delimiter, join } from 'node:path';
import { fixtureResult } from '../helpers/child.mjs';
import { cpuTest, deviceTest } from '../helpers/devices.mjs';
import { launch, launchOn, Program } from '../helpers/ranks-launcher.mjs';
import { PATIENCE_MS } from '../helpers/patience.mjs';
import { fixturePath, freePort, holdPort } from '../helpers/ranks-process.mjs';
import test from '../helpers/test.mjs';

const REPORT = fixturePath('report.mjs');
const ON_CPU = { WARPSTEP_DEVICE: 'cpu', WARPSTEP_TIMEOUT_MS: String(PATIENCE_MS / 2) };

const startAlone = (t, env) => new Program(t, [process.execPath, REPORT], { ...ON_CPU, ...env });

async function assertFormsGroup(t, programs, worldSize, device = 'cpu') {
  for (const program of programs) await program.assertExit(t, 0);
  const ranks = [...Array(worldSize).keys()];
  t.deepEqual(
    programs.flatMap((program) => program.reports()),
    ranks.map((rank) => ({ rank, worldSize, device, ranks, ranksOfHalf: ranks.filter((r) => r % 2 === rank % 2) })),
  );
}

cpuTest('with no variables set, a script is a world of one', (t) => assertFormsGroup(t, [startAlone(t)], 1));

deviceTest('warpstep run forms a group', (t, device) =>
  assertFormsGroup(t, [launchOn(t, device, 3, [REPORT])], 3, device),
);

cpuTest('two launchers form one group', async (t) => {
  const options = ['--nproc', 2, '--nnodes', 2, '--address', '127.0.0.1', '--port', await freePort()];
  const start = (node) => launch(t, [...options, '--node-rank', node, REPORT], { ...ON_CPU, WARPSTEP_TOKEN: 'ours' });
  await assertFormsGroup(t, [start(0), start(1)], 4);
});

cpuTest("under torchrun's variables, ranks meet beside the port that its store holds", async (t) => {
  const port = await freePort();
  const store = await holdPort(port);
  t.teardown(() => store.close());
  store.on('connection', () => t.fail('a rank connected to the store'));
  const common = { TORCHELASTIC_RUN_ID: 'none', WORLD_SIZE: '2', LOCAL_WORLD_SIZE: '2', MASTER_PORT: String(port) };
  const start = (rank) => startAlone(t, { ...common, MASTER_ADDR: 'localhost', RANK: rank, LOCAL_RANK: rank });
  await assertFormsGroup(t, ['0', '1'].map(start), 2);
});

const SCHEDULERS = {
  srun: (rank, worldSize, job) => ({
    SLURM_PROCID: rank,
    SLURM_LOCALID: rank,
    SLURM_STEP_NUM_TASKS: worldSize,
    SLURM_STEP_NUM_NODES: 1,
    SLURM_JOB_ID: job,
    SLURM_STEP_ID: 0,
    // As with --mpi=pmi2.
    PMI_RANK: rank,
    PMI_SIZE: worldSize,
  }),
  "Open MPI's mpirun": (rank, worldSize, job) => ({
    OMPI_COMM_WORLD_RANK: rank,
    OMPI_COMM_WORLD_LOCAL_RANK: rank,
    OMPI_COMM_WORLD_SIZE: worldSize,
    OMPI_COMM_WORLD_LOCAL_SIZE: worldSize,
    PMIX_NAMESPACE: job,
    // Of the daemon that srun started for it.
    SLURM_PROCID: 0,
    SLURM_STEP_NUM_TASKS: 1,
  }),
  "MPICH's mpiexec": (rank, worldSize) => ({
    PMI_RANK: rank,
    MPI_LOCALRANKID: rank,
    PMI_SIZE: worldSize,
    MPI_LOCALNRANKS: worldSize,
  }),
};

for (const [name, variablesOf] of Object.entries(SCHEDULERS)) {
  cpuTest(`the variables of ${name} form a group`, async (t) => {
    const port = await freePort();
    const start = (rank) => startAlone(t, { ...variablesOf(rank, 2, 7), MASTER_PORT: port });
    await assertFormsGroup(t, [0, 1].map(start), 2);
  });
}

cpuTest('a batch script, an interactive shell and a task with WORLD_SIZE=1 are each a world of one', async (t) => {
  const task = SCHEDULERS.srun(3, 8, 7);
  for (const env of [
    { SLURM_PROCID: 0, SLURM_NTASKS: 8 },
    { ...task, SLURM_PTY_PORT: 1 },
    { ...task, WORLD_SIZE: 1 },
  ])
    await assertFormsGroup(t, [startAlone(t, env)], 1);
});

/** What a rank with these variables and this many GPUs would do. It opens no socket. */
const planOf = (t, env, gpus = 8) =>
  fixtureResult(t, 'distributed/plan.mjs', [gpus], { env: { WARPSTEP_DEVICE: undefined, ...env } });

cpuTest("a scheduler's task has its own rank and GPU, its job's port, and no layer that trains alone", async (t) => {
  const plan = await planOf(t, SCHEDULERS.srun(3, 8, 7));
  t.like(plan, { rank: 3, worldSize: 8, device: 'cuda:3', address: '127.0.0.1' });
  t.regex(plan.withoutGroup, /SLURM_STEP_NUM_TASKS is above 1 .*initProcessGroup/);
  t.like(await planOf(t, SCHEDULERS.srun(5, 8, 7), 1), { rank: 5, device: 'cuda:0', port: plan.port });
  t.not((await planOf(t, SCHEDULERS.srun(3, 8, 8))).port, plan.port);
  const nested = { ...SCHEDULERS.srun(3, 8, 7), RANK: 1, LOCAL_RANK: 1, WORLD_SIZE: 2 };
  t.like(await planOf(t, nested), { rank: 1, worldSize: 2, device: 'cuda:1', port: 29500 });
});

const hasTorchrun = process.env.PATH.split(delimiter).some((folder) => existsSync(join(folder, 'torchrun')));

(hasTorchrun ? test : test.skip)('torchrun --no-python forms a group', async (t) => {
  const meeting = ['--master-addr', '127.0.0.1', '--master-port', await freePort()];
  const command = ['torchrun', '--no-python', '--nproc-per-node', 2, ...meeting, process.execPath, REPORT];
  await assertFormsGroup(t, [new Program(t, command, ON_CPU)], 2);
});

cpuTest('a wrong variable is named', async (t) => {
  const cases = [
    [{ WORLD_SIZE: 'two' }, /WORLD_SIZE.*'two'/],
    [{ WORLD_SIZE: '2' }, /RANK/],
    [{ WORLD_SIZE: '2', RANK: '2' }, /RANK.*from 0 to 1/],
    [{ MASTER_PORT: '70000' }, /MASTER_PORT/],
    [{ WORLD_SIZE: '2', RANK: '0', MASTER_ADDR: '0.0.0.0' }, /at which the other ranks reach rank 0/],
    [{ SLURM_PROCID: 3, SLURM_STEP_NUM_TASKS: 8 }, /srun started 8 ranks.*set MASTER_ADDR/],
    [{ ...SCHEDULERS.srun(3, 8, 7), SLURM_STEP_NUM_NODES: 2 }, /set MASTER_ADDR/],
    [{ ...SCHEDULERS.srun(0, 8, 7), WORLD_SIZE: 4 }, /rank \(or RANK\)/],
    [{ WARPSTEP_TIMEOUT_MS: '0' }, /WARPSTEP_TIMEOUT_MS/],
  ];
  for (const [env, message] of cases) t.regex((await startAlone(t, env).assertExit(t, 1)).stderr, message);
});
