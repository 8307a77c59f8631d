// Draws each large workload's speed as a share of its floor, ours beside PyTorch's, as an SVG.
import type { AssessedRow } from './results.mjs';

const [WIDTH, LEFT, RIGHT, TOP, BOTTOM] = [880, 232, 56, 112, 20];
const [BAR, ROW] = [11, 34];
const [OURS, PEER, INK, FAINT, GRID] = ['#1a6fd4', '#b4bac2', '#1f2328', '#59636e', '#e3e6ea'];

const escape = (text: string) => text.replace(/[&<>"]/g, (character) => `&#${character.charCodeAt(0)};`);

function element(name: string, attributes: Record<string, string | number>, content: string = ''): string {
  const written = Object.entries(attributes).map(
    ([key, value]) => `${key}="${typeof value === 'number' ? Number(value.toFixed(1)) : escape(value)}"`,
  );
  return `<${name} ${written.join(' ')}>${content}</${name}>`;
}

const text = (x: number, y: number, words: string, style?: Record<string, string | number>): string =>
  element('text', { x, y, fill: INK, ...style }, escape(words));

const bar = (x: number, y: number, width: number, fill: string): string =>
  element('rect', { x, y, width, height: BAR, rx: 2, fill });

/** `source` names the card and the date. */
export function drawChart(rows: AssessedRow[], source: string) {
  const most = Math.max(1, ...rows.flatMap(({ ofFloor = 0, peerOfFloor = 0 }) => [ofFloor, peerOfFloor]));
  const lengthOf = (share: number) => (share / most) * (WIDTH - LEFT - RIGHT);
  const height = TOP + rows.length * ROW + BOTTOM;
  const title = 'Speed as a share of the memory bus';
  const subtitle = `${source}. 100% moves the workload's bytes at the speed of a plain copy.`;

  const grid = [0, 25, 50, 75, 100].flatMap((percent) => {
    const x = LEFT + lengthOf(percent / 100);
    return [
      element('line', { x1: x, x2: x, y1: TOP - 8, y2: height - BOTTOM, stroke: percent % 100 ? GRID : PEER }),
      text(x, TOP - 14, `${percent}%`, { fill: FAINT, 'text-anchor': 'middle', 'font-size': 11 }),
    ];
  });

  function labelledBar(y: number, share: number | undefined, fill: string, ink: string): string[] {
    if (share === undefined) return [];
    const end = LEFT + lengthOf(share);
    // A white bar behind the label hides the grid lines.
    const label = `${Math.round(100 * share)}%`;
    return [
      bar(end, y, 38, '#fff'),
      bar(LEFT, y, end - LEFT, fill),
      text(end + 5, y + BAR - 1.5, label, { fill: ink, 'font-size': 11 }),
    ];
  }

  const bars = rows.flatMap(({ name, ofFloor, peerOfFloor }, i) => {
    const y = TOP + i * ROW;
    return [
      text(LEFT - 10, y + BAR + 5, name.replace(/(?<=\d)x(?=\d)/g, '×'), { 'text-anchor': 'end' }),
      ...labelledBar(y, ofFloor, OURS, OURS),
      ...labelledBar(y + BAR + 2, peerOfFloor, PEER, FAINT),
    ];
  });

  const parts = [
    `<title>${title}</title>`,
    element('rect', { width: WIDTH, height, fill: '#fff' }),
    text(20, 30, title, { 'font-size': 17, 'font-weight': 600 }),
    text(20, 50, subtitle, { fill: FAINT }),
    bar(LEFT, 65, 18, OURS),
    text(LEFT + 24, 75, 'warpstep, called from Node'),
    bar(LEFT + 220, 65, 18, PEER),
    text(LEFT + 244, 75, 'PyTorch at its best, replayed as a graph'),
    ...grid,
    ...bars,
  ];
  const frame = { xmlns: 'http://www.w3.org/2000/svg', width: WIDTH, height, viewBox: `0 0 ${WIDTH} ${height}` };
  const font = { 'font-family': 'system-ui, Helvetica, Arial, sans-serif', 'font-size': 12 };
  return `${element('svg', { ...frame, ...font, role: 'img' }, `\n${parts.join('\n')}\n`)}\n`;
}
