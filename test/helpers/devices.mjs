// Runs a test on the CPU and on a GPU. Without a GPU its half shows as skipped, or fails if WARPSTEP_REQUIRE_GPU=1.
import { devices } from 'warpstep';
import test from './test.mjs';

export const gpu = devices().find((device) => device !== 'cpu');

const gpuIsRequired = process.env.WARPSTEP_REQUIRE_GPU === '1';

/** `body` gets (t, device). */
export function gpuTest(title, body) {
  const fullTitle = `${title} [cuda]`;
  if (gpu) test(fullTitle, (t) => body(t, gpu));
  else if (gpuIsRequired) test(fullTitle, (t) => t.fail('WARPSTEP_REQUIRE_GPU is set, but no GPU is usable'));
  else test.skip(fullTitle, body);
}

export function cpuTest(title, body) {
  test(`${title} [cpu]`, (t) => body(t, 'cpu'));
}

export function deviceTest(title, body) {
  cpuTest(title, body);
  gpuTest(title, body);
}

/** A kind of GPU test that shows as skipped unless the variable is 1. */
const optInGpuTest = (variable) => (title, body) => {
  if (process.env[variable] === '1') gpuTest(title, body);
  else test.skip(`${title} [cuda, ${variable}=1]`, body);
};

/** It takes long or needs tens of gigabytes. */
export const largeGpuTest = optInGpuTest('WARPSTEP_LARGE_TESTS');

/** It takes all the card's memory, so nothing else can run beside it. */
export const fullCardTest = optInGpuTest('WARPSTEP_FULL_CARD_TESTS');
