import { availableParallelism } from 'node:os';

const needsWholeCard = process.env.WARPSTEP_LARGE_TESTS === '1' || process.env.WARPSTEP_FULL_CARD_TESTS === '1';

export default {
  files: ['test/**/*.test.mjs'],
  // A process per file: tests count device memory and set environment variables.
  workerThreads: false,
  // Each process, and each rank that it starts, holds a CUDA context.
  concurrency: needsWholeCard ? 1 : Math.min(availableParallelism(), 4),
  timeout: '3m',
};
