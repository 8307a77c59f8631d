// What the program that started this process says of its place in a job. Nothing here loads the addon.

/** An empty variable counts as unset. */
export function variable(name: string | undefined): string | undefined {
  return name === undefined || process.env[name] === '' ? undefined : process.env[name];
}

/** The names of the variables that a cluster's launcher sets in place of RANK, WORLD_SIZE and LOCAL_RANK. */
export interface Scheduler {
  name: string;
  rank: string;
  worldSize: string;
  localRank: string;
  localWorldSize?: string;
  machines?: string;
  /** Together they are the same on all ranks of a job, and differ from other jobs'. */
  job: string[];
}

const SLURM: Scheduler = {
  name: 'srun',
  rank: 'SLURM_PROCID',
  // Not SLURM_NTASKS, which a batch script has too although it is a single process.
  worldSize: 'SLURM_STEP_NUM_TASKS',
  localRank: 'SLURM_LOCALID',
  machines: 'SLURM_STEP_NUM_NODES',
  job: ['SLURM_JOB_ID', 'SLURM_STEP_ID'],
};

const OPEN_MPI: Scheduler = {
  name: 'mpirun',
  rank: 'OMPI_COMM_WORLD_RANK',
  worldSize: 'OMPI_COMM_WORLD_SIZE',
  localRank: 'OMPI_COMM_WORLD_LOCAL_RANK',
  localWorldSize: 'OMPI_COMM_WORLD_LOCAL_SIZE',
  job: ['PMIX_NAMESPACE'],
};

/** MPICH, Intel MPI and MVAPICH. */
const HYDRA: Scheduler = {
  name: 'mpiexec',
  rank: 'PMI_RANK',
  worldSize: 'PMI_SIZE',
  localRank: 'MPI_LOCALRANKID',
  localWorldSize: 'MPI_LOCALNRANKS',
  job: [],
};

/** The one that started this process. MPI's come first, since in a Slurm job they start their daemons through srun. */
export function scheduler(): Scheduler | undefined {
  const isSet = (name: string) => variable(name) !== undefined;
  if (isSet(OPEN_MPI.worldSize)) return OPEN_MPI;
  // srun sets PMI_SIZE too when it is given --mpi=pmi2.
  if (isSet(HYDRA.worldSize) && (isSet(HYDRA.localRank) || !isSet(SLURM.worldSize))) return HYDRA;
  // What is typed into the shell of `srun --pty` runs once, however many tasks there are.
  return isSet(SLURM.worldSize) && !isSet('SLURM_PTY_PORT') ? SLURM : undefined;
}

/** The name of the variable that gives the world size, which may be unset. */
export function worldSizeVariable(): string {
  return variable('WORLD_SIZE') === undefined ? (scheduler()?.worldSize ?? 'WORLD_SIZE') : 'WORLD_SIZE';
}
