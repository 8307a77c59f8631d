// A checkpoint is the model under torchvision's keys, with the optimizer beside it, so it also serves as `--weights`.
import * as ws from 'warpstep';
import type { RetinaNet } from './retinanet.mjs';
import type { Trainer } from './trainer.mjs';

const OPTIMIZER = 'optimizer.';
const CLASSIFIER = 'head.classification_head.cls_logits.';

const without = (prefix: string, state: ws.StateDict): ws.StateDict =>
  Object.fromEntries(Object.entries(state).filter(([key]) => !key.startsWith(prefix)));

/** Lends `use` a file's contents, and names the file in whatever `use` throws. */
async function withFile<T>(path: string, use: (tensors: ws.StateDict, metadata: Partial<Record<string, string>>) => T) {
  const { tensors, metadata } = await ws.load(path);
  try {
    return use(tensors, metadata);
  } catch (cause) {
    throw new Error(`${path}: ${(cause as Error).message}`, { cause });
  } finally {
    for (const tensor of Object.values(tensors)) tensor.dispose();
  }
}

/** `settings` are what a run must share with this one to go on from it. */
export function saveCheckpoint(path: string, { model, optimizer, step }: Trainer, settings: Record<string, string>) {
  const moments = Object.entries(optimizer.stateDict()).map(([key, tensor]) => [OPTIMIZER + key, tensor] as const);
  const tensors = { ...model.stateDict(), ...Object.fromEntries(moments) };
  return ws.save(path, tensors, { metadata: { ...settings, step: String(step) } });
}

export function loadCheckpoint(path: string, trainer: Trainer, settings: Record<string, string>): Promise<void> {
  return withFile(path, (tensors, metadata) => {
    if (!/^\d+$/.test(metadata.step ?? '') || !(`${CLASSIFIER}bias` in tensors))
      throw new Error('it is not a checkpoint of this example; to start from a model, use --weights');
    for (const [name, value] of Object.entries(settings)) {
      if (metadata[name] !== value)
        throw new Error(
          `its run has ${name} ${metadata[name] ?? 'unknown'}, and this one ${value}; to start anew from its model, use --weights`,
        );
    }
    const moments = Object.entries(tensors).filter(([key]) => key.startsWith(OPTIMIZER));
    trainer.model.loadStateDict(without(OPTIMIZER, tensors));
    trainer.optimizer.loadStateDict(
      Object.fromEntries(moments.map(([key, tensor]) => [key.slice(OPTIMIZER.length), tensor])),
    );
    trainer.step = Number(metadata.step);
  });
}

/** Loads a ResNet's weights or a whole RetinaNet's, and says what they were used for. */
export function loadWeights(path: string, model: RetinaNet): Promise<string> {
  return withFile(path, (tensors) => {
    if ('conv1.weight' in tensors) {
      model.backbone.body.loadStateDict(without('fc.', tensors));
      return 'the backbone';
    }
    if (!(`${CLASSIFIER}bias` in tensors))
      throw new Error(
        `expected the weights of a ResNet (conv1.weight, ...) or of a RetinaNet (${CLASSIFIER}bias, ...)`,
      );
    return ws.scope(() => {
      const [weights, own] = [without(OPTIMIZER, tensors), model.stateDict()];
      const hasOtherClasses = weights[`${CLASSIFIER}bias`].size !== own[`${CLASSIFIER}bias`].size;
      if (hasOtherClasses) for (const key of ['weight', 'bias']) weights[CLASSIFIER + key] = own[CLASSIFIER + key];
      model.loadStateDict(weights);
      return hasOtherClasses ? 'all but the last classifying layer, since the classes differ,' : 'the detector';
    });
  });
}
