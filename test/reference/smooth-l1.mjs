/** In plain float64, on row-major arrays of one length. Returns each element's weighted loss and its slope in x. */
export function smoothL1(x, target, { beta = 1, weight } = {}) {
  const terms = x.map((value, i) => {
    const [gap, factor] = [value - target[i], weight?.[i] ?? 1];
    if (factor === 0) return [0, 0];
    const quadratic = Math.abs(gap) < beta;
    return (quadratic ? [gap ** 2 / (2 * beta), gap / beta] : [Math.abs(gap) - beta / 2, Math.sign(gap)]).map(
      (term) => factor * term,
    );
  });
  return { losses: terms.map(([loss]) => loss), slopes: terms.map(([, slope]) => slope) };
}
