// Runs a test on the CPU and on a GPU. Without a GPU its half shows as skipped, or fails if WARPSTEP_REQUIRE_GPU=1.
import test from 'ava';
import { devices } from 'warpstep';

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

/** A GPU test that takes long or needs tens of gigabytes. It shows as skipped unless WARPSTEP_LARGE_TESTS=1. */
export function largeGpuTest(title, body) {
  if (process.env.WARPSTEP_LARGE_TESTS === '1') gpuTest(title, body);
  else test.skip(`${title} [cuda, WARPSTEP_LARGE_TESTS=1]`, body);
}
