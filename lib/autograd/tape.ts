// Records the ops of a forward pass, and walks them back.
import { invalid, type WarpstepError } from '../runtime/errors.js';
import { scope } from '../runtime/scope.js';
import { FLOATS } from '../tensor/dtype.js';
import { coincide, overlaps } from '../tensor/overlap.js';
import { detachedViews, type Recorder, recording, type ViewArguments } from '../tensor/recording.js';
import type { Storage } from '../tensor/storage.js';
import { Tensor } from '../tensor/tensor.js';
import type { View } from '../tensor/view.js';
import { EarlierConstants } from './constants.js';
import { ForwardStreams } from './forward-streams.js';
import { type Gradient, ParameterGradient, type Seed } from './gradient.js';
import { Node } from './node.js';
import { VIEW_RULES, ViewGradient } from './views.js';

export function noGradient(op: string, name: string): WarpstepError {
  return invalid(
    op,
    `expected ${name} to need no gradient, since ${op} has none for it, got one that depends on a parameter; pass detach(${name}) to treat it as a constant`,
  );
}

export class Tape implements Recorder {
  readonly #parameters: ParameterGradient[] = [];
  readonly #gradients = new Map<View, Gradient>();
  /** Each storage that holds something with a gradient, and the parameters in it. */
  readonly #storages = new Map<Storage, View[]>();
  readonly #nodes: Node[] = [];
  #insideCustomOp = false;
  readonly #constants = new EarlierConstants();
  readonly #streams = new ForwardStreams();

  constructor(
    readonly seed: Seed,
    /** Each parameter's value, and its `grad`. */
    grads: ReadonlyMap<View, View>,
    accumulate: boolean,
  ) {
    for (const [value, grad] of grads) this.#addParameter(value, grad, accumulate);
  }

  static get active(): Tape | undefined {
    return recording.active as Tape | undefined;
  }

  #addParameter(value: View, grad: View, accumulate: boolean): void {
    const gradient = new ParameterGradient(value, grad, accumulate);
    this.#parameters.push(gradient);
    this.#gradients.set(value, gradient);
    this.#streams.noteHome(gradient.place);
    const neighbours = this.#storages.get(value.storage);
    if (neighbours) neighbours.push(value);
    else this.#storages.set(value.storage, [value]);
  }

  /** The gradient of an op's argument, if it needs one. */
  gradientOf(op: string, name: string, view: View): Gradient | undefined {
    const gradient = this.#gradients.get(view) ?? this.#gradientOfAlias(op, name, view);
    if (gradient && this.#insideCustomOp) {
      throw invalid(
        op,
        `expected ${name} to be an input of the differentiable op that uses it, got a tensor from outside that needs a gradient`,
      );
    }
    return gradient;
  }

  /** A view of a parameter that was made before the tape began would otherwise pass for a constant. */
  #gradientOfAlias(op: string, name: string, view: View): Gradient | undefined {
    const parameter = this.#storages.get(view.storage)?.find((value) => overlaps(value, view));
    if (!parameter || !FLOATS.includes(view.dtype) || detachedViews.has(view)) return undefined;
    if (coincide(view, parameter)) return this.#gradients.get(parameter);
    throw invalid(
      op,
      `expected ${name}, a view of a parameter, to be made inside gradients, got one made before; make it there, or detach it`,
    );
  }

  /** Runs the forward function of a `differentiable` op, whose gradient covers its inputs and nothing else. */
  asCustomOp<T>(forward: () => T): T {
    const outer = this.#insideCustomOp;
    this.#insideCustomOp = true;
    try {
      return forward();
    } finally {
      this.#insideCustomOp = outer;
    }
  }

  keepEarlierConstants(): void {
    this.#constants.keep((view) => this.#gradients.has(view));
  }

  expectConstant(op: string, name: string, view: View): void {
    if (this.gradientOf(op, name, view)) throw noGradient(op, name);
  }

  expectUnrecorded(op: string, name: string, view: View): void {
    const parameters = this.#storages.get(view.storage);
    if (parameters && (parameters.length === 0 || parameters.some((value) => overlaps(value, view))))
      throw invalid(op, `expected ${name} to need no gradient, since it is written in place, got one that does`);
  }

  recordView<Op extends keyof ViewArguments>(op: Op, source: View, result: View, args: ViewArguments[Op]): void {
    const gradient = FLOATS.includes(result.dtype) && this.gradientOf(op, 'the tensor', source);
    if (!gradient || result === source) return;
    const rule = VIEW_RULES[op](source, result, ...args);
    if (!rule) throw noGradient(op, 'the tensor');
    this.#gradients.set(result, new ViewGradient(result, gradient, rule));
  }

  recordCopy(op: string, source: View, result: View): void {
    const name = 'the tensor';
    const gradient = this.gradientOf(op, name, source);
    if (!gradient) return;
    if (result.dtype === 'complex64' || result.dtype.startsWith('float8')) throw noGradient(op, name);
    if (!FLOATS.includes(result.dtype)) return;
    using copied = Tensor.sharing(result);
    this.record(new Node(op, [{ name, view: source, gradient }]), (node) => {
      node.gradientOf(source);
      node.derive(copied, (upstream) => {
        gradient.pass(upstream);
      });
    });
  }

  /** Puts `node` on the tape, if `describe` gives it a backward pass. */
  record(node: Node, describe: (node: Node) => void): void {
    node.guard(() => {
      describe(node);
      const cut = node.step && node.inputs.find(({ view }) => !node.claimed.has(view));
      if (cut) throw noGradient(node.op, cut.name);
      if (node.step) this.#streams.noteOp(node.op, node.step.upstream.place);
    });
    if (!node.step) {
      node.dispose();
      return;
    }
    const { output, upstream } = node.step;
    this.#nodes.push(node);
    this.#gradients.set(output, upstream);
    if (!this.#storages.has(output.storage)) this.#storages.set(output.storage, []);
  }

  /**
   * The nodes that the loss depends on, last first, each with the parameters whose gradients it completes. A saved
   * tensor that has changed is found here, before any gradient is written.
   */
  #plan(loss: Gradient | undefined): { node: Node; completes: ParameterGradient[] }[] {
    const lastWriters = new Map<Gradient | undefined, ParameterGradient[] | undefined>([[loss?.root, undefined]]);
    const plan = [];
    for (const node of this.#nodes.toReversed()) {
      if (!lastWriters.has(node.step?.upstream)) {
        node.dispose();
        continue;
      }
      node.expectUnchanged();
      const completes: ParameterGradient[] = [];
      for (const { gradient } of node.inputs) lastWriters.set(gradient.root, completes);
      plan.push({ node, completes });
    }
    for (const parameter of this.#parameters) lastWriters.get(parameter)?.push(parameter);
    return plan;
  }

  /** Writes every parameter's gradient, and tells `onComplete` of each as soon as its last write is queued. */
  backward(loss: Gradient | undefined, onComplete: (grad: View) => void): void {
    const plan = this.#plan(loss);
    const finish = (parameter: ParameterGradient) => {
      parameter.finish();
      onComplete(parameter.grad);
    };
    this.#streams.join();
    for (const { grad } of this.#parameters) grad.storage.noteWrite();
    loss?.addSeed(this.seed);
    // No node writes these, so an observer that waits for several gradients need not wait for them.
    const written = new Set(plan.flatMap(({ completes }) => completes));
    for (const parameter of this.#parameters) if (!written.has(parameter)) finish(parameter);
    for (const { node, completes } of plan) {
      const { step } = node;
      if (step) {
        node.expectUnchanged();
        // An op on an empty batch may hand over nothing, but the ops before it may have collectives to join.
        if (step.upstream.isEmpty) step.upstream.addSeed(0);
        scope(() => {
          step.backward(step.upstream);
        });
      }
      node.dispose();
      completes.forEach(finish);
    }
  }

  dispose(): void {
    for (const node of this.#nodes) node.dispose();
    this.#streams.dispose();
    this.#constants.dispose();
  }
}
