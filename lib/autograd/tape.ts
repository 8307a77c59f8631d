// Records the ops of a forward pass, and walks them back.
import { invalid, type WarpstepError } from '../runtime/errors.js';
import { openScopes, scoped } from '../runtime/scope.js';
import { FLOATS } from '../tensor/dtype.js';
import { coincide, overlaps } from '../tensor/overlap.js';
import { detachedViews, type Recorder, recording, type ViewArguments } from '../tensor/recording.js';
import { Tensor } from '../tensor/tensor.js';
import type { View } from '../tensor/view.js';
import { EarlierConstants } from './constants.js';
import { ForwardStreams } from './forward-streams.js';
import { type Gradient, ParameterGradient, type Seed } from './gradient.js';
import { Node, type Step } from './node.js';
import { announceComplete } from './observers.js';
import type { ParameterList } from './parameter-list.js';
import { VIEW_RULES, ViewGradient } from './views.js';

export function noGradient(op: string, name: string): WarpstepError {
  return invalid(
    op,
    `expected ${name} to need no gradient, since ${op} has none for it, got one that depends on a parameter; pass detach(${name}) to treat it as a constant`,
  );
}

let lastSerial = 0;

export class Tape implements Recorder {
  readonly #serial = ++lastSerial;
  readonly #list: ParameterList;
  /** In the list's order. */
  readonly #parameters: ParameterGradient[] = [];
  /** Those of ops' results and of views. */
  readonly #gradients = new Map<View, Gradient>();
  readonly #nodes: Node[] = [];
  #insideCustomOp = false;
  #constants: EarlierConstants | undefined;
  readonly #outerScopes = openScopes().length;
  readonly #streams = new ForwardStreams();

  constructor(
    readonly seed: Seed,
    list: ParameterList,
    accumulate: boolean,
  ) {
    this.#list = list;
    const { values, grads } = list;
    for (const { storage } of values) this.#streams.noteHome(storage.place);
    for (let i = 0; i < values.length; i++)
      this.#parameters.push(new ParameterGradient(values[i], grads[i], accumulate));
    // The backward pass needs these even if the forward pass disposes them.
    for (const { storage } of grads) storage.hold();
    if (typeof seed !== 'number') seed.storage.hold();
  }

  static get active(): Tape | undefined {
    return recording.active as Tape | undefined;
  }

  #find(view: View): Gradient | undefined {
    const index = this.#list.indices.get(view);
    return index === undefined ? this.#gradients.get(view) : this.#parameters[index];
  }

  /** The gradient of an op's argument, if it needs one. */
  gradientOf(op: string, name: string, view: View): Gradient | undefined {
    const gradient = this.#find(view) ?? this.#gradientOfAlias(op, name, view);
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
    const parameter = this.#list.storages.get(view.storage)?.find((value) => overlaps(value, view));
    if (!parameter || !FLOATS.includes(view.dtype) || detachedViews.has(view)) return undefined;
    if (coincide(view, parameter)) return this.#find(parameter);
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
    (this.#constants ??= new EarlierConstants(this.#outerScopes)).keep((view) => this.#find(view) !== undefined);
  }

  expectConstant(op: string, name: string, view: View): void {
    if (this.gradientOf(op, name, view)) throw noGradient(op, name);
  }

  expectUnrecorded(op: string, name: string, view: View): void {
    const parameters = this.#list.storages.get(view.storage);
    if (parameters ? parameters.some((value) => overlaps(value, view)) : view.storage.recordedBy === this.#serial)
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
    const describe = (node: Node) => {
      node.derive(copied, (upstream) => {
        gradient.pass(upstream);
      });
    };
    this.record(new Node(op, [{ name, view: source, gradient, claimed: true }]), describe, undefined);
  }

  /** Puts `node` on the tape, if `describe` gives it a backward pass. */
  record<Result>(node: Node, describe: (node: Node, result: Result) => void, result: Result): void {
    try {
      describe(node, result);
      if (node.step) this.#append(node, node.step);
      else node.dispose();
    } catch (error) {
      node.dispose();
      throw error;
    }
  }

  #append(node: Node, { output, upstream }: Step): void {
    for (const { name, claimed } of node.inputs) if (!claimed) throw noGradient(node.op, name);
    this.#streams.noteOp(node.op, upstream.place);
    this.#nodes.push(node);
    this.#gradients.set(output, upstream);
    output.storage.recordedBy = this.#serial;
  }

  /**
   * The nodes that the loss depends on, last first. A saved tensor that has changed is found here, before any gradient
   * is written.
   */
  #plan(loss: Gradient | undefined): Node[] {
    if (loss) loss.root.lastWriter = null;
    const plan = [];
    for (let i = this.#nodes.length - 1; i >= 0; i--) {
      const node = this.#nodes[i];
      if (node.step?.upstream.lastWriter === undefined) {
        node.dispose();
        continue;
      }
      node.expectUnchanged();
      for (const { gradient } of node.inputs) gradient.root.lastWriter = node;
      plan.push(node);
    }
    for (const parameter of this.#parameters) parameter.lastWriter?.completes.push(parameter);
    return plan;
  }

  /** Writes every parameter's gradient, and announces each as soon as its last write is queued. */
  backward(loss: Gradient | undefined): void {
    const plan = this.#plan(loss);
    this.#streams.join();
    for (const { storage } of this.#list.grads) storage.noteWrite();
    loss?.addSeed(this.seed);
    // No node writes these, so an observer that waits for several gradients need not wait for them.
    for (const parameter of this.#parameters) if (!parameter.lastWriter) finish(parameter);
    for (const node of plan) {
      const { upstream, backward } = node.step as Step;
      node.expectUnchanged();
      // An op on an empty batch may hand over nothing, but the ops before it may have collectives to join.
      if (upstream.isEmpty) upstream.addSeed(0);
      scoped(() => {
        backward(upstream);
      });
      node.dispose();
      for (const parameter of node.completes) finish(parameter);
    }
  }

  dispose(): void {
    for (const node of this.#nodes) node.dispose();
    this.#streams.dispose();
    this.#constants?.dispose();
    for (const { storage } of this.#list.grads) storage.dispose();
    if (typeof this.seed !== 'number') this.seed.storage.dispose();
  }
}

function finish(parameter: ParameterGradient): void {
  parameter.finish();
  announceComplete(parameter.grad);
}
