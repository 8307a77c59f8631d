/** a [..., M, K] times b [..., K, N], and the gradients of a, b and a bias, one term at a time. */
export function batchedMatmul(a, aShape, b, bShape) {
  const rank = Math.max(aShape.length, bShape.length);
  const [ofA, ofB] = [aShape, bShape].map((shape) => [...Array(rank - shape.length).fill(1), ...shape].slice(0, -2));
  const batches = ofA.map((extent, dim) => (extent === 1 ? ofB[dim] : extent));
  const [[m, k], n] = [aShape.slice(-2), bShape.at(-1)];
  const count = batches.reduce((size, extent) => size * extent, 1);

  /** Which of a factor's matrices the product's `batch` uses. */
  function matrixOf(extents, batch) {
    let [index, stride] = [0, 1];
    for (let dim = batches.length - 1; dim >= 0; batch = Math.floor(batch / batches[dim--])) {
      index += ((batch % batches[dim]) % extents[dim]) * stride;
      stride *= extents[dim];
    }
    return index;
  }

  function forEachTerm(visit) {
    for (let batch = 0; batch < count; batch++) {
      const [first, second] = [matrixOf(ofA, batch), matrixOf(ofB, batch)];
      for (let row = 0; row < m; row++) {
        for (let inner = 0; inner < k; inner++) {
          for (let column = 0; column < n; column++)
            visit((first * m + row) * k + inner, (second * k + inner) * n + column, (batch * m + row) * n + column);
        }
      }
    }
  }

  function backward(upstream) {
    const [aGrad, bGrad, biasGrad] = [a.length, b.length, n].map((length) => Array(length).fill(0));
    forEachTerm((inA, inB, inOut) => {
      aGrad[inA] += upstream[inOut] * b[inB];
      bGrad[inB] += upstream[inOut] * a[inA];
    });
    upstream.forEach((value, at) => (biasGrad[at % n] += value));
    return [aGrad, bGrad, biasGrad];
  }

  const product = Array(count * m * n).fill(0);
  forEachTerm((inA, inB, inOut) => (product[inOut] += a[inA] * b[inB]));
  return { shape: [...batches, m, n], product, backward };
}
