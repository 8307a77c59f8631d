// Figures and tables as text. A table is a list of rows, the heading first; its first column holds names.

export type Table = string[][];

const optional = (value: number | undefined, write: (value: number) => string): string =>
  value === undefined ? '-' : write(value);

export const figure = (value: number | undefined) => optional(value, (x) => x.toFixed(x < 100 ? 1 : 0));

export const percent = (ratio: number | undefined) => optional(ratio, (x) => `${(100 * x).toFixed(1)}%`);

export const times = (ratio: number | undefined) => optional(ratio, (x) => `${x.toFixed(x < 10 ? 2 : 1)}×`);

export const mebibytes = (bytes: number | undefined) => optional(bytes, (x) => figure(x / 2 ** 20));

export const gibibytes = (bytes: number | undefined) => optional(bytes, (x) => `${(x / 2 ** 30).toFixed(2)} GiB`);

export const milliseconds = (us: number | undefined) => optional(us, (x) => (x / 1000).toFixed(2));

export const seconds = (value: number | undefined) => optional(value, (x) => `${x.toFixed(1)} s`);

export const ratioOf = (a: number | undefined, b: number | undefined) =>
  a === undefined || b === undefined ? undefined : a / b;

export const verdict = (met: boolean | undefined) => (met === undefined ? '-' : met ? 'yes' : 'NO');

export const terabytesPerSecond = (bytesPerSecond: number) => `${(bytesPerSecond / 1e12).toFixed(3)} TB/s`;

function padded(table: Table): Table {
  const widths = table[0].map((_, column) => Math.max(3, ...table.map((row) => row[column].length)));
  return table.map((row) => row.map((cell, column) => cell[column ? 'padStart' : 'padEnd'](widths[column])));
}

/** Prints the tables that have rows. */
export function printTables(tables: Table[]) {
  for (const table of tables.filter(({ length }) => length > 1))
    console.log(['', ...padded(table).map((row) => row.join('  '))].join('\n'));
}

export function markdownTable(table: Table) {
  const [heading, ...rows] = padded(table);
  const rule = heading.map((cell, column) => '-'.repeat(cell.length - 1) + (column ? ':' : '-'));
  return [heading, rule, ...rows].map((row) => `| ${row.join(' | ')} |`).join('\n');
}
