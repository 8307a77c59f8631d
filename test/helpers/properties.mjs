// fast-check with a fixed seed. WARPSTEP_TEST_SEED picks another one, and WARPSTEP_TEST_RUNS multiplies the runs.
import fc from 'fast-check';

export const seed = Number(process.env.WARPSTEP_TEST_SEED ?? 1);
export const runsFactor = Number(process.env.WARPSTEP_TEST_RUNS ?? 1);

/** Widths of vectors, warps, tiles and blocks, and of blocks whose threads take several vectors each. */
const BOUNDARIES = [2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536];

/** Every size in [min, max] that is on or next to a boundary. */
export function boundarySizes({ min = 1, max = 4097 } = {}) {
  const sizes = new Set([0, ...BOUNDARIES.flatMap((boundary) => [boundary - 1, boundary, boundary + 1])]);
  return [...sizes].filter((size) => size >= min && size <= max);
}

/** Mostly boundary sizes, and now and then any size in [min, max]. */
export function boundarySize({ min = 1, max = 4097 } = {}) {
  return fc.oneof(
    { weight: 4, arbitrary: fc.constantFrom(...boundarySizes({ min, max })) },
    { weight: 1, arbitrary: fc.integer({ min, max }) },
  );
}

/** Options for planLayout and makeTensor, for a tensor of this rank. */
export function layoutOptions(rank) {
  const dims = Array.from({ length: rank }, (_, dim) => dim);
  return fc.record({
    offset: fc.constantFrom(0, 0, 1, 2, 3, 4, 8, 16),
    order: fc.oneof(fc.constant(dims), fc.shuffledSubarray(dims, { minLength: rank })),
    step: fc.constantFrom(1, 1, 1, 1, 2, 3),
    padding: fc.constantFrom(0, 0, 0, 1, 3, 16),
  });
}

/**
 * Runs `check(t, sample)` on `runs` samples of an arbitrary, or of a record of arbitraries, and reports the smallest
 * failing one. `check` must assert with the `t` that it is handed.
 */
export async function checkProperty(t, arbitrary, check, { runs = 50 } = {}) {
  const samples = arbitrary instanceof fc.Arbitrary ? arbitrary : fc.record(arbitrary);
  const property = fc.asyncProperty(samples, async (sample) => {
    const attempt = await t.try(check, sample);
    attempt.discard();
    if (!attempt.passed) throw new Error(attempt.errors.map(describeFailure).join('\n'));
  });
  const numRuns = Math.ceil(runs * runsFactor);
  // Shrinking large tensors is slow; the time limit only cuts that short.
  const result = await fc.check(property, { seed, numRuns, interruptAfterTimeLimit: 150_000 });
  if (result.failed) t.fail(`${fc.defaultReportMessage(result)}\n${result.errorInstance?.message ?? ''}`);
  else t.is(result.numRuns, numRuns);
}

function describeFailure({ message, formattedDetails = [] }) {
  return [message, ...formattedDetails.map(({ label, formatted }) => `${label}\n${formatted}`)].join('\n');
}
