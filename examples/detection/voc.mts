// Reads a Pascal VOC folder: ImageSets/Main/{trainval,test}.txt, Annotations/ID.xml and JPEGImages/ID.jpg.
import { access, readdir, readFile } from 'node:fs/promises';
import { join, parse } from 'node:path';
import sharp from 'sharp';
import { type Box, clipped, type Dataset, type Sample } from './dataset.mjs';
import { type Annotation, parseAnnotation } from './voc-annotation.mjs';

const IMAGE_EXTENSION = /^\.(jpe?g|png|webp|tiff?|gif|avif)$/i;
/** Images beyond this many bytes of pixels are decoded again each time that they are used. */
const CACHE_BYTES = 2 ** 31;
const FILES_AT_ONCE = 16;

interface Size {
  width: number;
  height: number;
}

type Entry = Omit<Sample, 'objects'> & Pick<Annotation, 'objects'>;

/** Puts the path in front of whatever goes wrong. */
async function reading<T>(path: string, read: () => Promise<T>): Promise<T> {
  try {
    return await read();
  } catch (cause) {
    const { code, message } = cause as NodeJS.ErrnoException;
    throw new Error(code === 'ENOENT' ? `${path} is missing` : `${path}: ${message.split('\n')[0]}`, { cause });
  }
}

const readText = async (path: string) => new TextDecoder('utf-8', { fatal: true }).decode(await readFile(path));

function readIds(folder: string, split: string): Promise<string[]> {
  const path = join(folder, 'ImageSets', 'Main', `${split}.txt`);
  return reading(path, async () => {
    const ids = (await readText(path)).split(/[\r\n]/).map((line) => line.trim());
    if (!ids.some(Boolean)) throw new Error('it lists no images');
    return ids.filter(Boolean);
  });
}

/** Gives the path of an ID's image, whatever its extension. */
async function imageFinder(folder: string): Promise<(id: string) => string> {
  const names = new Map<string, string[]>();
  for (const file of await reading(folder, () => readdir(folder, { recursive: true }))) {
    const { dir, name, ext } = parse(file.normalize());
    if (IMAGE_EXTENSION.test(ext)) names.set(join(dir, name), [...(names.get(join(dir, name)) ?? []), file]);
  }
  return (id) => {
    const found = names.get(id.normalize()) ?? [`${id}.jpg`];
    if (found.length > 1) throw new Error(`${folder} has both ${found.sort().join(' and ')}; keep one`);
    return join(folder, found[0]);
  };
}

/**
 * The size of the picture that the boxes were drawn on. Most tools show an image turned as its EXIF data says, and some
 * as it is stored; the annotation's own size tells which.
 */
async function annotatedFrame(path: string, size: Annotation['size']): Promise<Size & { autoOrient: boolean }> {
  const { autoOrient: turned, width, height } = await sharp(path).metadata();
  if (!size || (size[0] === turned.width && size[1] === turned.height)) return { ...turned, autoOrient: true };
  if (size[0] === width && size[1] === height) return { width, height, autoOrient: false };
  throw new Error(`it is ${turned.width}×${turned.height}, but its annotation's <size> says ${size.join('×')}`);
}

async function readEntry(annotationPath: string, imagePath: string, longestSide: number, cache: { room: number }) {
  const annotation = await reading(annotationPath, async () => parseAnnotation(await readText(annotationPath)));
  const frame = await reading(imagePath, async () => {
    await access(imagePath);
    return annotatedFrame(imagePath, annotation.size);
  });
  const scale = Math.min(1, longestSide / Math.max(frame.width, frame.height));
  const [width, height] = [frame.width, frame.height].map((side) => Math.max(1, Math.round(side * scale)));
  const decode = () =>
    reading(imagePath, () =>
      sharp(imagePath, { autoOrient: frame.autoOrient, failOn: 'error' })
        .flatten()
        .resize(width, height, { fit: 'fill' })
        .toColourspace('srgb')
        .raw({ depth: 'uchar' })
        .toBuffer(),
    );

  // Every image is decoded now, so that a broken one stops the run before it starts.
  let cached: Uint8Array | undefined = await decode();
  if ((cache.room -= cached.length) < 0) cached = undefined;
  const resized = (box: Box) =>
    clipped(box, frame).map((edge, i) => edge * (i % 2 ? height / frame.height : width / frame.width)) as Box;
  const objects = annotation.objects
    .map((object) => ({ ...object, box: resized(object.box) }))
    .filter(({ box: [x1, y1, x2, y2] }) => x2 > x1 && y2 > y1);
  return { width, height, objects, pixels: async () => cached ?? decode() } satisfies Entry;
}

/** Images are shrunk to at most `longestSide`. Boxes are clipped to them, and those with no area are dropped. */
export async function readVoc(folder: string, longestSide: number): Promise<Dataset> {
  const splits = [await readIds(folder, 'trainval'), await readIds(folder, 'test')];
  const imageOf = await imageFinder(join(folder, 'JPEGImages'));
  const cache = { room: CACHE_BYTES };
  const read = async (id: string) =>
    readEntry(join(folder, 'Annotations', `${id}.xml`), imageOf(id), longestSide, cache);
  const ids = splits.flat();
  const entries: Entry[] = [];
  for (let first = 0; first < ids.length; first += FILES_AT_ONCE)
    entries.push(...(await Promise.all(ids.slice(first, first + FILES_AT_ONCE).map(read))));

  const classes = [...new Set(entries.flatMap(({ objects }) => objects.map(({ name }) => name)))].sort();
  const samples = entries.map((entry) => ({
    ...entry,
    objects: entry.objects.map(({ name, ...object }) => ({ ...object, label: classes.indexOf(name) })),
  }));
  const [training, validation] = [samples.slice(0, splits[0].length), samples.slice(splits[0].length)];
  if (training.every(({ objects }) => objects.length === 0))
    throw new Error(`${folder} has no box to train on in its trainval images`);
  if (validation.every(({ objects }) => objects.every(({ difficult }) => difficult)))
    throw new Error(`${folder} has no box to score in its test images`);
  return { classes, training, validation };
}
