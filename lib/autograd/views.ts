// A view has no node on the tape. Its gradient is the same view of its source's gradient, so that an op can write
// through a transpose or a slice straight into a parameter's `grad`.
import { fill, withPlain, withTemporary } from '../tensor/copy.js';
import type { ViewArguments } from '../tensor/recording.js';
import { permute, slice, transpose, tryReshape } from '../tensor/reshaping.js';
import { segment, type View } from '../tensor/view.js';
import { Gradient, OP, type Producer, type Seed, store } from './gradient.js';

export type ViewRule =
  /** Every element appears once. Each function gives undefined where the strides do not allow it. */
  | { kind: 'rearranges'; forward: (view: View) => View | undefined; backward: (view: View) => View | undefined }
  | { kind: 'selects'; forward: (view: View) => View }
  | { kind: 'repeats' };

const UNCHANGED: ViewRule = { kind: 'rearranges', forward: (view) => view, backward: (view) => view };

type Rules = {
  [Op in keyof ViewArguments]: (source: View, result: View, ...args: ViewArguments[Op]) => ViewRule | undefined;
};

/** Undefined for a view that has no gradient. Only real tensors ever need one. */
export const VIEW_RULES: Rules = {
  reshape: (source, result) => ({
    kind: 'rearranges',
    forward: (view) => tryReshape(view, result.shape),
    backward: (view) => tryReshape(view, source.shape),
  }),
  permute(_source, _result, dims) {
    const order = dims.map((dim) => (dim + dims.length) % dims.length);
    const inverse = order.map((_, dim) => order.indexOf(dim));
    return { kind: 'rearranges', forward: (view) => permute(view, order), backward: (view) => permute(view, inverse) };
  },
  transpose(_source, _result, dim0, dim1) {
    const swap = (view: View) => transpose(view, dim0, dim1);
    return { kind: 'rearranges', forward: swap, backward: swap };
  },
  slice: (_source, _result, ...range) => ({ kind: 'selects', forward: (view) => slice(view, ...range) }),
  expand: () => ({ kind: 'repeats' }),
  view: (source, result) => (source.dtype === result.dtype ? UNCHANGED : undefined),
  conj: () => UNCHANGED,
  real: () => UNCHANGED,
  imag: () => undefined,
};

export class ViewGradient extends Gradient {
  constructor(
    value: View,
    private readonly source: Gradient,
    private readonly rule: ViewRule,
  ) {
    super(value, source.root);
  }

  override addSeed(seed: Seed): void {
    if (this.rule.kind === 'rearranges') this.source.addSeed(seed);
    else super.addSeed(seed);
  }

  protected addSameShape(contribution: View): void {
    const { rule, source } = this;
    if (rule.kind === 'selects') {
      this.writeView((out, accumulate) => {
        store(out, contribution, accumulate);
      });
      return;
    }
    const restored = rule.kind === 'repeats' ? contribution : rule.backward(contribution);
    if (restored) {
      source.addView(restored);
      return;
    }
    withPlain(OP, contribution, contribution.dtype, (plain) => {
      source.addView(segment(plain, 0, source.shape));
    });
  }

  writeView(produce: Producer<View>): void {
    const { rule, source } = this;
    if (rule.kind === 'repeats') {
      this.writeApart(produce);
      return;
    }
    source.writeView((whole, accumulate) => {
      if (rule.kind === 'selects' && !accumulate) fill(OP, whole, 0);
      const out = rule.forward(whole);
      if (out) {
        produce(out, accumulate);
        return;
      }
      withTemporary(OP, this.place, this.shape, whole.dtype, (plain) => {
        produce(plain, false);
        store(whole, segment(plain, 0, whole.shape), accumulate);
      });
    });
  }
}
