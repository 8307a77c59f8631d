// These install the package as a user would, which takes a registry and a compiler, so `npm test` leaves them out.
export default { files: ['test/package/*.check.mjs'], workerThreads: false, serial: true, timeout: '20m' };
