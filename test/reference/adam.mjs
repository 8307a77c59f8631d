// Adam in plain float64. Options have the library's names and defaults.

export const VARIANTS = ['adamw', 'adam', 'apex', 'apexEpsInsideSqrt'];

/** One step from { value, grad, m, v } to a new { value, m, v }. `step` counts from 1. */
export function adamUpdate({ value, grad, m, v }, options) {
  const { step, lr = 1e-3, betas: [beta1, beta2] = [0.9, 0.999], eps = 1e-8, weightDecay = 0 } = options;
  const { variant = 'adamw', biasCorrection = true, gradScale = 1 } = options;
  const [c1, c2] = biasCorrection ? [1 - beta1 ** step, 1 - beta2 ** step] : [1, 1];
  const s = (lr * Math.sqrt(c2)) / c1;
  const torchStep = (first, second) => ((lr / c1) * first) / (Math.sqrt(second / c2) + eps);
  const move = {
    adamw: (p, first, second) => p * (1 - lr * weightDecay) - torchStep(first, second),
    adam: (p, first, second) => p - torchStep(first, second),
    apex: (p, first, second) => p - s * (first / (Math.sqrt(second) + eps) + weightDecay * p),
    apexEpsInsideSqrt: (p, first, second) => p - s * (first / Math.sqrt(second + eps) + weightDecay * p),
  }[variant];

  const next = { value: Float64Array.from(value), m: Float64Array.from(m), v: Float64Array.from(v) };
  for (let i = 0; i < value.length; i++) {
    const g = grad[i] / gradScale + (variant === 'adam' ? weightDecay * value[i] : 0);
    next.m[i] = beta1 * m[i] + (1 - beta1) * g;
    next.v[i] = beta2 * v[i] + (1 - beta2) * g * g;
    next.value[i] = move(value[i], next.m[i], next.v[i]);
  }
  return next;
}

/** The L2 norm of all the gradients together, after unscaling. */
export function gradientNorm(grads, scale = 1) {
  return Math.sqrt(grads.reduce((total, grad) => grad.reduce((sum, g) => sum + (g / scale) ** 2, total), 0));
}

export const clipFactor = (norm, maxGradNorm = Infinity) => Math.min(1, maxGradNorm / (norm + 1e-6));

/** FusedAdam over arrays. `states[i]` holds parameter i's { value, m, v }, and `options.lr` may be set at any time. */
export class ReferenceAdam {
  steps = 0;
  skippedSteps = 0;
  gradNorm = undefined;
  #cleanSteps = 0;
  #ownSteps = [];
  #growthInterval;

  /** `overrides[i]` holds the settings of parameter i's group, `frozen` among them. */
  constructor(values, options = {}, overrides = []) {
    const { lossScale = 1 } = options;
    const dynamic = typeof lossScale !== 'number';
    this.options = { ...options };
    this.overrides = overrides;
    this.lossScale = dynamic ? (lossScale.initial ?? 65536) : lossScale;
    this.#growthInterval = dynamic ? (lossScale.growthInterval ?? 2000) : undefined;
    this.states = values.map((value) => ({
      value: Float64Array.from(value),
      m: new Float64Array(value.length),
      v: new Float64Array(value.length),
    }));
  }

  /** `grads` arrive multiplied by `lossScale`. */
  step(grads) {
    const { skipNonFinite = true, maxGradNorm } = this.options;
    this.gradNorm = gradientNorm(
      grads.filter((_, i) => !this.overrides[i]?.frozen),
      this.lossScale,
    );
    if (skipNonFinite && !Number.isFinite(this.gradNorm)) {
      this.skippedSteps++;
      this.#rescale(0.5);
      return;
    }
    const gradScale = this.lossScale / (maxGradNorm === undefined ? 1 : clipFactor(this.gradNorm, maxGradNorm));
    this.steps++;
    this.states = this.states.map((state, i) => {
      if (this.overrides[i]?.frozen) return state;
      const step = (this.#ownSteps[i] = (this.#ownSteps[i] ?? 0) + 1);
      return adamUpdate({ ...state, grad: grads[i] }, { ...this.options, ...this.overrides[i], step, gradScale });
    });
    if (++this.#cleanSteps === this.#growthInterval) this.#rescale(2);
  }

  #rescale(factor) {
    this.#cleanSteps = 0;
    if (this.#growthInterval !== undefined) this.lossScale *= factor;
  }
}
