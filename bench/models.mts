// The sizes of well-known models' parameter tensors, in the order of their layers.

/** 148 tensors, 124,439,808 values. */
export function gpt2Small() {
  const width = 768;
  const layerNorm = [width, width];
  const linear = (inputs: number, outputs: number) => [inputs * outputs, outputs];
  const attention = [...layerNorm, ...linear(width, 3 * width), ...linear(width, width)];
  const feedForward = [...layerNorm, ...linear(width, 4 * width), ...linear(4 * width, width)];
  const blocks = Array.from({ length: 12 }, () => [...attention, ...feedForward]);
  return [50257 * width, 1024 * width, ...blocks.flat(), ...layerNorm];
}

/** 161 tensors, 25,557,032 values. */
export function resNet50() {
  const convolutionAndNorm = (inputs: number, outputs: number, kernel: number): number[] => [
    inputs * outputs * kernel ** 2,
    outputs,
    outputs,
  ];
  const sizes = convolutionAndNorm(3, 64, 7);
  let inputs = 64;
  for (const [stage, blocks] of [3, 4, 6, 3].entries()) {
    const width = 64 << stage;
    for (let block = 0; block < blocks; block++) {
      sizes.push(...convolutionAndNorm(inputs, width, 1), ...convolutionAndNorm(width, width, 3));
      sizes.push(...convolutionAndNorm(width, 4 * width, 1));
      if (block === 0) sizes.push(...convolutionAndNorm(inputs, 4 * width, 1));
      inputs = 4 * width;
    }
  }
  return [...sizes, inputs * 1000, 1000];
}
