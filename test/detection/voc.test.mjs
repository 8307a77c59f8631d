import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import sharp from 'sharp';
import { overlayOf, writePicture } from '../../examples/detection/picture.mjs';
import { readVoc } from '../../examples/detection/voc.mjs';
import { annotation, image, vocFolder } from '../fixtures/detection/voc.mjs';
import { temporaryFolder } from '../helpers/files.mjs';
import test from '../helpers/test.mjs';

const [SIZE, BOX, WHITE] = [
  [32, 16],
  [0, 0, 8, 8],
  [255, 255, 255],
];
const [XML, JPEG, TRAINVAL] = ['Annotations/a.xml', 'JPEGImages/a.jpg', 'ImageSets/Main/trainval.txt'];
const picture = () => image(SIZE, [[WHITE, BOX]]);
const CLEAN = { [XML]: annotation([['cell', BOX]], SIZE), [JPEG]: await picture().jpeg().toBuffer() };

const read = (t, changes, longestSide = 640) => readVoc(vocFolder(t, { ...CLEAN, ...changes }), longestSide);

/** The sample has this size and one object, and its pixels are white inside that box and nowhere else. */
async function assertSample(t, { training: [sample] }, [width, height], box) {
  t.like(sample, { width, height, objects: [{ box, label: 0, difficult: false }] });
  const isInside = (x, y) => x >= box[0] && y >= box[1] && x < box[2] && y < box[3];
  const wanted = Array.from({ length: 3 * width * height }, (_, at) =>
    isInside(Math.floor(at / 3) % width, Math.floor(at / 3 / width)),
  );
  t.deepEqual(
    Array.from(await sample.pixels(), (value) => value > 127),
    wanted,
  );
}

const FORMATS = {
  'a JPEG': ['jpg', () => picture().jpeg()],
  'a grey JPEG': ['JPEG', () => picture().toColourspace('b-w').jpeg()],
  'a CMYK JPEG': ['jpg', () => picture().toColourspace('cmyk').jpeg()],
  'a PNG with alpha': ['png', () => picture().ensureAlpha().png()],
  'a 16-bit grey PNG': ['png', () => picture().toColourspace('grey16').png()],
  'a PNG with a palette, named .jpg': ['jpg', () => picture().png({ palette: true })],
};

for (const [title, [extension, encode]] of Object.entries(FORMATS)) {
  test(`${title} reads as RGB`, async (t) => {
    const dataset = await read(t, { [JPEG]: undefined, [`JPEGImages/a.${extension}`]: await encode().toBuffer() });
    await assertSample(t, dataset, SIZE, BOX);
  });
}

test('an image is turned as its EXIF data says, unless it was annotated as stored', async (t) => {
  const onItsSide = await picture().withMetadata({ orientation: 6 }).jpeg().toBuffer();
  const [turnedSize, turnedBox] = [
    [16, 32],
    [8, 0, 16, 8],
  ];
  for (const size of [turnedSize, undefined, [0, 0]])
    await assertSample(
      t,
      await read(t, { [JPEG]: onItsSide, [XML]: annotation([['cell', turnedBox]], size) }),
      turnedSize,
      turnedBox,
    );
  await assertSample(t, await read(t, { [JPEG]: onItsSide }), SIZE, BOX);
});

test('a large image shrinks with its boxes', async (t) => {
  await assertSample(t, await read(t, {}, 16), [16, 8], [0, 0, 4, 4]);
});

test('byte order marks, CRLF, blank lines and spaces change nothing', async (t) => {
  const fromWindows = (text) => `\uFEFF${text.replaceAll('\n', '\r\n')}`;
  const xml = `<?xml version="1.0" encoding="utf-8"?>\n<!-- <object> -->${annotation([[' cell\n', [' 0', '0.0', '8e0', 8]]])}`;
  const dataset = await read(t, { [XML]: fromWindows(xml), [TRAINVAL]: fromWindows('a \n\n') });
  t.deepEqual([dataset.classes, dataset.training.length], [['cell'], 1]);
  await assertSample(t, dataset, SIZE, BOX);
});

test('boxes keep their fractions and flags, are put in order and clipped, and are dropped if they have no area', async (t) => {
  const objects = [
    ['b', [0.5, 1.25, 7.75, 9], 1],
    ['007', [9, 8, 1, 2]],
    ['b', [-3, 2, 40, 17]],
    ['b', [4, 4, 4, 9]],
    ['b', [33, 0, 40, 9]],
  ];
  const { classes, training } = await read(t, {
    [XML]: annotation(objects),
    'Annotations/no boxes.v2.xml': annotation([]),
    'JPEGImages/no boxes.v2.png': await image([5, 7]).png().toBuffer(),
  });
  t.deepEqual(classes, ['007', 'b']);
  t.deepEqual(training[0].objects, [
    { box: [0.5, 1.25, 7.75, 9], difficult: true, label: 1 },
    { box: [1, 2, 9, 8], difficult: false, label: 0 },
    { box: [0, 2, 32, 16], difficult: false, label: 1 },
  ]);
  t.deepEqual([training[1].width, training[1].height, training[1].objects], [5, 7, []]);
});

const BAD_FOLDERS = {
  'a missing list': [{ [TRAINVAL]: undefined }, /trainval\.txt is missing$/],
  'an empty list': [{ [TRAINVAL]: '\n' }, /trainval\.txt: it lists no images$/],
  'a list in UTF-16': [{ [TRAINVAL]: Buffer.from('\uFEFFa', 'utf16le') }, /trainval\.txt: .*utf-8$/],
  'a missing annotation': [{ [XML]: undefined }, /a\.xml is missing$/],
  'a cut annotation': [{ [XML]: CLEAN[XML].slice(0, -20) }, /a\.xml: it is not well-formed XML/],
  'another kind of XML': [{ [XML]: '<svg/>' }, /a\.xml: expected one <annotation>/],
  'a decimal comma': [{ [XML]: annotation([['cell', [0, 0, '8,5', 8]]]) }, /a\.xml: .*<xmax> .* object 1.* got "8,5"$/],
  'an object with no name': [{ [XML]: annotation([['', BOX]]) }, /a\.xml: expected one <name> in object 1/],
  'the size of another image': [
    { [XML]: annotation([['cell', BOX]], [64, 32]) },
    /a\.jpg: it is 32×16, .* says 64×32$/,
  ],
  'no boxes at all': [{ [XML]: annotation([]) }, /has no box to train on/],
  'only difficult boxes': [{ [XML]: annotation([['cell', BOX, 1]]) }, /has no box to score/],
  'a missing image': [{ [JPEG]: undefined }, /a\.jpg is missing$/],
  'a cut image': [{ [JPEG]: CLEAN[JPEG].subarray(0, -8) }, /a\.jpg: /],
  'text in place of an image': [{ [JPEG]: 'not found' }, /a\.jpg: .*unsupported image format/],
  'two images of one name': [{ 'JPEGImages/a.png': CLEAN[JPEG] }, /has both a\.jpg and a\.png/],
};

for (const [title, [changes, message]] of Object.entries(BAD_FOLDERS))
  test(`a folder with ${title} is refused by name`, (t) => t.throwsAsync(read(t, changes), { message }));

test('a class name stays text in the picture', async (t) => {
  const { classes, validation } = await read(t, {
    [XML]: annotation([['&lt;/text&gt;&lt;b&gt; R&amp;D &#233;', BOX]]),
  });
  t.deepEqual(classes, ['</text><b> R&D é']);
  const detections = [{ box: [16, 8, 24, 14], label: 0, score: 0.9 }];
  t.regex(overlayOf(detections, classes, 32, 16, 1), />&#60;\/text&#62;&#60;b&#62; R&#38;D é 0\.90<\/text><\/svg>$/);

  const path = join(temporaryFolder(t), 'picture.png');
  await writePicture(path, validation, [detections], [`${classes[0]}\x07`]);
  const { data, info } = await sharp(path).removeAlpha().raw().toBuffer({ resolveWithObject: true });
  const colourAt = (x, y) => [...data.subarray(3 * (y * info.width + x)).subarray(0, 3)];
  t.deepEqual([info.width, info.height], [400, 200]);
  t.deepEqual(
    [colourAt(200, 150), colourAt(250, 150)],
    [
      [255, 102, 102],
      [0, 0, 0],
    ],
    'the edge of the box, and its inside',
  );
});

test('captions show letters, whatever fonts the machine has', async (t) => {
  const { validation } = await read(t, {});
  const path = join(temporaryFolder(t), 'picture.png');
  const drawn = async (name) => {
    await writePicture(path, validation, [[{ box: [16, 8, 24, 14], label: 0, score: 0.9 }]], [name]);
    return readFileSync(path);
  };
  // Without a font, every letter is the same square.
  t.false((await drawn('cat')).equals(await drawn('dog')));
});
