// Draws images with their predicted boxes, side by side in one file.
import { fileURLToPath } from 'node:url';
import sharp from 'sharp';
import type { Sample } from './dataset.mjs';
import type { Detection } from './predict.mjs';

const [COLUMNS, ROWS] = [4, 3];
const [TILE_SIZE, GAP, FONT_SIZE] = [400, 6, 13];
const LOWEST_SHOWN_SCORE = 0.4;
const GOLDEN_ANGLE = 137.5;

// GPU containers seldom have fonts, and captions would then be rows of empty squares.
process.env.FONTCONFIG_FILE = fileURLToPath(new URL('fonts/fonts.conf', import.meta.url));

/** XML has no way to hold control characters. */
const asXmlText = (text: string) =>
  text.replace(/[\p{Cc}\p{Cs}\uFFFE\uFFFF]/gu, ' ').replace(/[&<>]/g, (mark) => `&#${mark.charCodeAt(0)};`);

/** The boxes and their captions, as SVG. */
export function overlayOf(
  detections: Detection[],
  classes: string[],
  width: number,
  height: number,
  scale: number,
): string {
  const shapes = detections
    .filter(({ score }) => score >= LOWEST_SHOWN_SCORE)
    .reverse()
    .map(({ box, label, score }) => {
      const [x1, y1, x2, y2] = box.map((edge) => edge * scale);
      const colour = `hsl(${(label * GOLDEN_ANGLE) % 360}, 100%, 70%)`;
      return `<rect x="${x1}" y="${y1}" width="${x2 - x1}" height="${y2 - y1}" fill="none" stroke="${colour}" stroke-width="2"/>
        <text x="${x1 + 3}" y="${y1 + FONT_SIZE}" fill="${colour}" stroke="black" stroke-width="2" paint-order="stroke"
        >${asXmlText(classes[label])} ${score.toFixed(2)}</text>`;
    });
  return `<svg xmlns="http://www.w3.org/2000/svg" width="${width}" height="${height}" font-family="DejaVu Sans Mono"
    font-size="${FONT_SIZE}">${shapes.join('')}</svg>`;
}

async function tileOf(sample: Sample, detections: Detection[], classes: string[]) {
  const scale = TILE_SIZE / Math.max(sample.width, sample.height);
  const [width, height] = [sample.width, sample.height].map((side) => Math.max(1, Math.round(side * scale)));
  const input = await sharp(await sample.pixels(), { raw: { width: sample.width, height: sample.height, channels: 3 } })
    .resize(width, height, { fit: 'fill' })
    .composite([{ input: Buffer.from(overlayOf(detections, classes, width, height, scale)) }])
    .png({ compressionLevel: 0 })
    .toBuffer();
  return { input, width, height };
}

/** Writes the first few samples as a PNG file. */
export async function writePicture(path: string, samples: Sample[], detections: Detection[][], classes: string[]) {
  const shown = samples.slice(0, COLUMNS * ROWS);
  const tiles = await Promise.all(shown.map((sample, index) => tileOf(sample, detections[index], classes)));
  const cellWidth = GAP + Math.max(...tiles.map(({ width }) => width));
  const cellHeight = GAP + Math.max(...tiles.map(({ height }) => height));
  const width = Math.min(tiles.length, COLUMNS) * cellWidth - GAP;
  const height = Math.ceil(tiles.length / COLUMNS) * cellHeight - GAP;
  const placed = tiles.map(({ input }, index) => ({
    input,
    left: (index % COLUMNS) * cellWidth,
    top: Math.floor(index / COLUMNS) * cellHeight,
  }));
  await sharp({ create: { width, height, channels: 3, background: 'white' } })
    .composite(placed)
    .png()
    .toFile(path);
}
