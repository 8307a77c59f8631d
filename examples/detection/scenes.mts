// A detection data set that needs no download: Fashion-MNIST's clothes, scaled, tinted and strewn over small images.
import { PIXELS, readDataset, type Split } from '../fashion-mnist/dataset.mjs';
import { type Box, type Dataset, iou, type Sample } from './dataset.mjs';

const CLASSES = ['top', 'trousers', 'pullover', 'dress', 'coat', 'sandal', 'shirt', 'sneaker', 'bag', 'boot'];
const [TRAINING_SCENES, VALIDATION_SCENES] = [2400, 300];
const SCENE_SIZE = 96;
const ITEM_SIZE = Math.sqrt(PIXELS);
const [SMALLEST_ITEM, LARGEST_ITEM] = [28, 44];
const PLACEMENT_TRIES = 16;
/** Darker pixels of an item lie outside its box. */
const FAINTEST = 20;

/** Uniform in [low, high). */
type Random = (low: number, high: number) => number;

interface Item {
  image: Uint8Array;
  label: number;
  left: number;
  top: number;
  size: number;
  tint: number[];
  box: Box;
}

function seededRandom(seed: number): Random {
  let state = seed;
  return (low, high) => {
    state = (Math.imul(state, 1664525) + 1013904223) >>> 0;
    return low + ((high - low) * state) / 2 ** 32;
  };
}

function tightBoxOf(image: Uint8Array): Box {
  let [x1, y1, x2, y2] = [ITEM_SIZE, ITEM_SIZE, 0, 0];
  for (let at = 0; at < PIXELS; at++) {
    if (image[at] < FAINTEST) continue;
    const [x, y] = [at % ITEM_SIZE, Math.floor(at / ITEM_SIZE)];
    x1 = Math.min(x1, x);
    y1 = Math.min(y1, y);
    x2 = Math.max(x2, x + 1);
    y2 = Math.max(y2, y + 1);
  }
  return [x1, y1, x2, y2];
}

function randomItem({ images, labels }: Split, random: Random): Item {
  const index = Math.floor(random(0, labels.length));
  const image = images.subarray(index * PIXELS, (index + 1) * PIXELS);
  const size = Math.floor(random(SMALLEST_ITEM, LARGEST_ITEM + 1));
  const [left, top] = [0, 1].map(() => Math.floor(random(0, SCENE_SIZE - size + 1)));
  const box = tightBoxOf(image).map((edge, i) => (i % 2 ? top : left) + (edge * size) / ITEM_SIZE) as Box;
  return { image, label: labels[index], left, top, size, tint: [0, 1, 2].map(() => random(0.7, 1)), box };
}

function paint(items: Item[], background: number): Uint8Array {
  const scene = new Uint8Array(3 * SCENE_SIZE ** 2).fill(background);
  for (const { image, left, top, size, tint } of items) {
    const sourceOf = (offset: number) => Math.floor(((offset + 0.5) * ITEM_SIZE) / size);
    for (let y = 0; y < size; y++) {
      for (let x = 0; x < size; x++) {
        const value = image[sourceOf(y) * ITEM_SIZE + sourceOf(x)];
        const at = 3 * ((top + y) * SCENE_SIZE + left + x);
        for (let channel = 0; channel < 3; channel++)
          scene[at + channel] = Math.max(scene[at + channel], value * tint[channel]);
      }
    }
  }
  return scene;
}

function randomScene(split: Split, random: Random): Sample {
  const items: Item[] = [];
  for (let tries = 0; tries < PLACEMENT_TRIES; tries++) {
    const item = randomItem(split, random);
    if (items.every(({ box }) => iou(box, item.box) === 0)) items.push(item);
  }
  const background = random(0, FAINTEST);
  return {
    width: SCENE_SIZE,
    height: SCENE_SIZE,
    objects: items.map(({ box, label }) => ({ box, label })),
    pixels: () => Promise.resolve(paint(items, background)),
  };
}

/** The same scenes on every call. No item of a validation scene is in a training scene. */
export function composeScenes(): Dataset {
  const { training, validation } = readDataset();
  const random = seededRandom(1);
  const scenesOf = (split: Split, length: number) => Array.from({ length }, () => randomScene(split, random));
  return {
    classes: CLASSES,
    training: scenesOf(training, TRAINING_SCENES),
    validation: scenesOf(validation, VALIDATION_SCENES),
  };
}
