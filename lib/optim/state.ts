// An optimizer's state dicts. Each tensor in a full one has its parameter's shape, whatever the layout in memory.
import { badState, copyState, noteLoad, shareAll, type StateDict, StateReader } from '../checkpoint/state-dict.js';
import { launch } from '../ops/gateway.js';
import type { Launch } from '../ops/launch.js';
import { show } from '../runtime/errors.js';
import { tensor } from '../tensor/create.js';
import { contiguousStrides, sameShape } from '../tensor/shape.js';
import { isLaidOut, isPlain, segment, type View } from '../tensor/view.js';
import { FORMAT_VERSION } from './control.js';
import type { Engine } from './engine.js';
import { type Field, fieldsFor, type PartState, stateKey } from './moments.js';

const SHARD_KEY = 'shard';
const OP = 'loadStateDict';

/** A shard's parts are runs of memory, so it says how each parameter that is not row-major lies there. */
const stridesKey = (index: number) => `state.${index}.strides`;

export function stateDictOf({ configuration, control, states, distribution }: Engine): StateDict {
  const moments = states.flatMap((state) =>
    fieldsFor(state.value.dtype).map((field) => [stateKey(state.index, field), state[field] as View] as const),
  );
  const dict = shareAll([...control.state(), ...moments]);
  if (!distribution.sharding) return dict;
  const device = configuration.place.name;
  dict[SHARD_KEY] = tensor(distribution.sharding.identity, { dtype: 'int32', device });
  for (const { index } of states) {
    const { value } = configuration.parameters[index];
    if (!isPlain(value)) dict[stridesKey(index)] = tensor(value.strides, { dtype: 'int64', device });
  }
  return dict;
}

function expectOwnShard(reader: StateReader, { configuration, states, distribution }: Engine): void {
  const [saved, own] = [reader.takeNumbers(SHARD_KEY, [2], 'integer'), distribution.sharding?.identity];
  if (!own || !sameShape(saved, own)) {
    const describe = ([rank, worldSize]: readonly number[]) => `rank ${rank} of ${worldSize}`;
    throw badState(
      `the state is the shard of ${describe(saved)}, and this is ${own ? describe(own) : 'a FusedAdam'}; save fullStateDict() to change the world size`,
    );
  }
  for (const { index } of states) {
    const [{ value }, key] = [configuration.parameters[index], stridesKey(index)];
    const { shape } = value;
    const strides = reader.has(key) ? reader.takeNumbers(key, [shape.length], 'integer') : contiguousStrides(shape);
    if (isLaidOut(value, strides)) continue;
    throw badState(
      `the state is a shard in which parameter ${index} has the strides ${show(strides)}, and here it has ${show(value.strides)}; save fullStateDict() to change layouts`,
    );
  }
}

/** Only 16-bit values have masters, and a state may come from a run in another dtype. */
function takeMoments(reader: StateReader, { index, value }: { index: number; value: View }) {
  const take = (field: Field) => reader.take(stateKey(index, field), value.shape);
  return { m: take('m'), v: take('v'), master: reader.has(stateKey(index, 'master')) ? take('master') : undefined };
}

/** The elements of a whole parameter's tensor that belong to one rank's part of it. */
function cut(call: Launch, whole: View, part: PartState, { strides }: View): View {
  return segment(isLaidOut(whole, strides) ? whole : call.copyOf(whole, strides), part.start, part.value.shape);
}

export function loadState(engine: Engine, state: StateDict): void {
  const { configuration, control, states, distribution } = engine;
  const { place, parameters } = configuration;
  const reader = new StateReader(state);
  const version = reader.takeVersion(FORMAT_VERSION);
  const isShard = reader.has(SHARD_KEY);
  if (isShard) expectOwnShard(reader, engine);
  const loadControl = control.prepareLoad(OP, reader, version);
  // A shard has this rank's parts; a full state has every parameter, of which this rank takes its parts.
  const stored = isShard ? states : parameters.map(({ value }, index) => ({ value, index }));
  const sources = new Map(stored.map((part) => [part.index, takeMoments(reader, part)]));
  reader.expectNothingLeft();

  launch({ op: OP, place }, (call) => {
    const copies = states.flatMap((part) =>
      fieldsFor(part.value.dtype).map((field) => {
        const [destination, source] = [part[field] as View, sources.get(part.index)?.[field]];
        // A missing master starts from the value, which replaces it again if it is loaded later.
        if (!source) return [destination, part.value] as const;
        const cuts = distribution.sharding && !isShard;
        return [destination, cuts ? cut(call, source, part, parameters[part.index].value) : source] as const;
      }),
    );
    copyState(OP, copies);
  });
  noteLoad([control.counters, control.lossScale]);
  loadControl();
}
