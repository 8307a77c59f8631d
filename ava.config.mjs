export default {
  files: ['test/**/*.test.mjs'],
  // A process per file: tests count device memory and set environment variables.
  workerThreads: false,
  // Late errors and the current stream belong to a device, so tests in a file take turns.
  serial: true,
  timeout: '3m',
};
