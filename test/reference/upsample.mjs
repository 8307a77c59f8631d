/** For each element of the row-major result, the index of the input element that it copies, by PyTorch's rule. */
export function nearestSources([images, channels, height, width], [rows, columns]) {
  const source = (index, from, to) => Math.min(Math.floor(Math.fround(index * Math.fround(from / to))), from - 1);
  return Array.from({ length: images * channels * rows * columns }, (_, index) => {
    const [plane, row, column] = [
      Math.floor(index / (rows * columns)),
      Math.floor(index / columns) % rows,
      index % columns,
    ];
    return (plane * height + source(row, height, rows)) * width + source(column, width, columns);
  });
}
