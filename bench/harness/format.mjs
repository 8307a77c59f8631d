// Figures and tables as text. A table is a list of rows, the heading first; its first column holds names.

/** @typedef {string[][]} Table */

/** @type {(value: number | undefined, write: (value: number) => string) => string} */
const optional = (value, write) => (value === undefined ? '-' : write(value));

/** @param {number | undefined} value */
export const figure = (value) => optional(value, (x) => x.toFixed(x < 100 ? 1 : 0));

/** @param {number | undefined} ratio */
export const percent = (ratio) => optional(ratio, (x) => `${(100 * x).toFixed(1)}%`);

/** @param {number | undefined} ratio */
export const times = (ratio) => optional(ratio, (x) => `${x.toFixed(x < 10 ? 2 : 1)}×`);

/** @param {number | undefined} bytes */
export const mebibytes = (bytes) => optional(bytes, (x) => figure(x / 2 ** 20));

/** @param {boolean | undefined} met */
export const verdict = (met) => (met === undefined ? '-' : met ? 'yes' : 'NO');

/** @param {number} bytesPerSecond */
export const terabytesPerSecond = (bytesPerSecond) => `${(bytesPerSecond / 1e12).toFixed(3)} TB/s`;

/** @type {(table: Table) => Table} */
function padded(table) {
  const widths = table[0].map((_, column) => Math.max(3, ...table.map((row) => row[column].length)));
  return table.map((row) => row.map((cell, column) => cell[column ? 'padStart' : 'padEnd'](widths[column])));
}

/**
 * Prints those that have rows.
 * @param {Record<string, Table>} tables
 */
export function printTables(tables) {
  for (const table of Object.values(tables).filter(({ length }) => length > 1))
    console.log(['', ...padded(table).map((row) => row.join('  '))].join('\n'));
}

/** @param {Table} table */
export function markdownTable(table) {
  const [heading, ...rows] = padded(table);
  const rule = heading.map((cell, column) => '-'.repeat(cell.length - 1) + (column ? ':' : '-'));
  return [heading, rule, ...rows].map((row) => `| ${row.join(' | ')} |`).join('\n');
}
