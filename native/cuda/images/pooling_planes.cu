// Max pooling of NCHW. The rows of all planes are one list, and a block takes a band of it, which is one run of memory
// however narrow or odd the planes are. Bands come in and go out through shared memory, in packs. A thread has one
// window, or going backward one square of 2 × 2 pixels. Where windows overlap it has a strip of them down a column, and
// loads each shared row once. Finding a window costs more than pooling it, so the planes are split into a few sections,
// and a block has the same band in each.
#include "cuda/images/pooling.cuh"
#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/staging.cuh"

namespace warpstep::cuda {
namespace {

// Few threads with long strips, since setting a thread up costs as much as several windows.
constexpr int kThreads = 128;
constexpr int kMostSections = 4;
template <class T>
constexpr int kSections = 2 * kMostSections / sizeof(T);

// An array of planes.
struct Sections {
  void* starts[kMostSections];
  int height, width;
  // In shared memory, in packs: where the first section's rows are kept, and how far apart the sections are.
  int firstPack, packs;
};

// A line is a row of windows, or going backward of squares.
struct Bands {
  Sections input, output, winners;
  int64_t linesPerSection;
  int linesPerBand, stripLength;
  Divider<int64_t> wideLinesPerPlane;
  Divider<int32_t> linesPerPlane, lineLength;
};

struct Band {
  // Planes are counted from the one that the band starts in.
  struct Place {
    int plane, row;
  };
  const Bands& bands;
  int64_t firstPlane;
  int firstRow, lines;

  WS_DEVICE explicit Band(const Bands& bands) : bands(bands) {
    const int64_t firstLine = int64_t(blockIdx.x) * bands.linesPerBand;
    const auto [plane, row] = bands.wideLinesPerPlane(firstLine);
    firstPlane = plane, firstRow = int(row);
    lines = int(min(bands.linesPerSection - firstLine, int64_t(bands.linesPerBand)));
  }

  WS_DEVICE Place placeOf(int line) const {
    const auto [plane, row] = bands.linesPerPlane(firstRow + line);
    return {plane, row};
  }

  // Calls visit(place, column, lines) for this thread's strips, which may run on into the next planes.
  template <int Side, class Visit>
  WS_DEVICE void forEachStrip(Visit visit) const {
    const int length = Side > kPoolStride ? bands.stripLength : 1;
#pragma unroll 1
    for (int task = threadIdx.x;; task += kThreads) {
      const auto [strip, column] = bands.lineLength(task);
      const int line = strip * length;
      if (line >= lines) return;
      visit(placeOf(line), column, Side > kPoolStride ? min(length, lines - line) : 1);
    }
  }
};

// The rows of an array that a band touches. In shared memory they keep the alignment that they have in global memory.
template <class Element, int N>
struct Rows {
  // Each section is moved by its own share of the block's threads.
  static constexpr int kMovers = kThreads / N;
  const Sections& array;
  int top, length;
  int64_t offset;

  // From row `begin` of the band's first plane to before row `end` of its last.
  WS_DEVICE Rows(const Sections& array, const Band& band, int begin, int lastPlane, int end)
      : array(array),
        top(max(begin, 0)),
        length((lastPlane * array.height + min(end, array.height) - top) * array.width),
        offset((band.firstPlane * array.height + top) * array.width) {}

  WS_DEVICE Element* global(int section) const { return static_cast<Element*>(array.starts[section]) + offset; }
  WS_DEVICE uint4* room(int section) const { return dynamicShared() + array.firstPack + section * array.packs; }
  WS_DEVICE unsigned skew(int section) const {
    return unsigned(reinterpret_cast<uintptr_t>(global(section))) % kPackBytes;
  }
  WS_DEVICE Element* shared(int section) const {
    return reinterpret_cast<Element*>(reinterpret_cast<char*>(room(section)) + skew(section));
  }
  WS_DEVICE int indexOf(int plane, int y, int x) const { return (plane * array.height + y - top) * array.width + x; }

  WS_DEVICE void startReading() const {
    const int section = threadIdx.x / kMovers, thread = threadIdx.x % kMovers;
    if (length > 0) startStaging(room(section), global(section), length * sizeof(Element), thread, kMovers);
  }

  WS_DEVICE void write() const {
    const int section = threadIdx.x / kMovers, thread = threadIdx.x % kMovers;
    constexpr int V = kPackLength<Element>;
    const Element* from = shared(section);
    Element* to = global(section);
    const int head = min(int(-skew(section) % kPackBytes / sizeof(Element)), length),
              tail = length - ((length - head) & (V - 1));
    // The first threads start early, so that each warp writes whole cache lines.
    for (int at = head + (thread - packsIntoLine(to + head)) * V; at < tail; at += kMovers * V) {
      if (at >= head) Pack<Element>::load(from + at).store(to + at);
    }
    if (thread < head) to[thread] = from[thread];
    if (tail + thread < length) to[tail + thread] = from[tail + thread];
  }

  template <class To>
  WS_DEVICE void load(To (&values)[N], int index) const {
#pragma unroll
    for (int j = 0; j < N; ++j) values[j] = convert<To>(shared(j)[index]);
  }

  template <class Values>
  WS_DEVICE void store(const Values& values, int index) const {
#pragma unroll
    for (int j = 0; j < N; ++j) shared(j)[index] = convert<Element>(values[j]);
  }

  WS_DEVICE Pack<Element, N> packAt(int index) const {
    Element values[N];
    load(values, index);
    return Pack<Element, N>::of(values);
  }
};

template <class Packed>
WS_DEVICE Packed either(bool isFirst, Packed first, Packed second) {
#pragma unroll
  for (int i = 0; i < first.kWords; ++i) second.words[i] = isFirst ? first.words[i] : second.words[i];
  return second;
}

template <class T, int Side>
__global__ void __launch_bounds__(kThreads) poolBands(MaxPool op, const __grid_constant__ Bands bands) {
  awaitEarlierKernels();
  constexpr int N = kSections<T>, kPadding = Side - kPoolStride;
  const Band band(bands);
  const auto last = band.placeOf(band.lines - 1);
  const Rows<T, N> input(bands.input, band, band.firstRow * kPoolStride - kPadding, last.plane,
                         (last.row + 1) * kPoolStride);
  input.startReading();
  const Rows<T, N> output(bands.output, band, band.firstRow, last.plane, last.row + 1);
  const Rows<uint8_t, N> winners(bands.winners, band, band.firstRow, last.plane, last.row + 1);
  finishStaging();
  __syncthreads();

  const int height = op.rows.input, width = op.columns.input;
  band.forEachStrip<Side>([&](Band::Place start, int column, int lines) {
    // One row of the window, whose even column is at `at`. A tap in the padding repeats that one, which changes
    // nothing.
    const bool hasLeft = kPadding > 0 && column > 0, hasRight = kPadding == 0 || column * kPoolStride + 1 < width;
    const auto poolRow = [&](int at) {
      const Pack<T, N> middle = input.packAt(at);
      Leaders<T, N> leaders(middle, kPadding);
      if constexpr (kPadding > 0) {
        leaders = {either(hasLeft, input.packAt(at - 1), middle), hasLeft ? 0 : 1};
        leaders.offer({middle, 1});
      }
      leaders.offer({either(hasRight, input.packAt(at + 1), middle), kPadding + hasRight});
      return leaders;
    };
    int row = start.row, from = input.indexOf(start.plane, row * kPoolStride, column * kPoolStride);
    int to = output.indexOf(start.plane, row, column);
    Leaders<T, N> above = poolRow(kPadding > 0 && row > 0 ? from - width : from);
#pragma unroll 1
    for (; lines > 0; --lines, to += op.columns.output) {
      const bool hasBelow = kPadding == 0 || row * kPoolStride + 1 < height;
      const Leaders<T, N> below = poolRow(hasBelow ? from + width : from);
      Leaders<T, N> leaders = above;
      if constexpr (kPadding > 0) {
        const Leaders<T, N> middle = poolRow(from).from(Side);
        if (row == 0) leaders = middle;
        leaders.offer(middle);
      }
      leaders.offer(below.from((kPadding + hasBelow) * Side));
      output.store(leaders.values(), to);
      if (op.winners) winners.store(leaders.taps, to);
      above = below;
      from += (hasBelow ? kPoolStride : 1) * width;
      if (++row == op.rows.output) row = 0;
    }
  });
  __syncthreads();
  output.write();
  if (op.winners) winners.write();
}

template <class T, int Side>
__global__ void __launch_bounds__(kThreads) unpoolBands(MaxPool op, const __grid_constant__ Bands bands) {
  awaitEarlierKernels();
  constexpr int N = kSections<T>, kAcross = Side - 1;
  const Band band(bands);
  const auto last = band.placeOf(band.lines - 1);
  const Rows<T, N> output(bands.output, band, band.firstRow, last.plane, last.row + kAcross);
  const Rows<uint8_t, N> winners(bands.winners, band, band.firstRow, last.plane, last.row + kAcross);
  output.startReading();
  winners.startReading();
  const Rows<T, N> input(bands.input, band, band.firstRow * kPoolStride, last.plane, (last.row + 1) * kPoolStride);
  finishStaging();
  __syncthreads();

  const int width = op.columns.input;
  band.forEachStrip<Side>([&](Band::Place start, int column, int lines) {
    int row = start.row, from = output.indexOf(start.plane, row, column);
    int to = input.indexOf(start.plane, row * kPoolStride, column * kPoolStride);
    Pooled<Wide<T>[N], int[N]> windows[kAcross][kAcross];
    const auto loadNextRow = [&](int down) {
#pragma unroll
      for (int across = 0; across < kAcross; ++across) {
        output.load(windows[down][across].gradients, from + across);
        winners.load(windows[down][across].winners, from + across);
      }
      from += op.columns.output;
    };
    if constexpr (kAcross > 1) loadNextRow(1);
#pragma unroll 1
    for (; lines > 0; --lines) {
      if constexpr (kAcross > 1) windows[0][0] = windows[1][0], windows[0][1] = windows[1][1];
      loadNextRow(kAcross - 1);
      unpoolSquare<T, N, Side>(
          op, row, column, [&](int down, int across, bool) { return windows[down][across]; },
          [&](int down, int across, const Wide<T>(&sums)[N]) { input.store(sums, to + down * width + across); });
      to += min(op.rows.input - row * kPoolStride, kPoolStride) * width;
      if (++row == op.rows.output) row = 0;
    }
  });
  __syncthreads();
  input.write();
}

template <class T, int Side>
bool launchBands(Stream& stream, const MaxPool& op) {
  constexpr int N = kSections<T>;
  const auto itemsAlong = [&](const SlidingWindow& window) {
    return op.backward ? divideUp(window.input, kPoolStride) : window.output;
  };
  const int64_t linesPerPlane = itemsAlong(op.rows), lineLength = itemsAlong(op.columns);
  const int64_t planes = divideUp(op.outer, N);
  // The last sections may overlap, which writes the same values twice and saves a test in every loop.
  const auto sectionsOf = [&](Dense array, int height, int width) {
    Sections sections{{}, height, width};
    for (int j = 0; j < N && array; ++j)
      sections.starts[j] = array.from(std::min(j * planes, op.outer - planes) * height * width).data;
    return sections;
  };
  Bands bands{sectionsOf(op.input, op.rows.input, op.columns.input),
              sectionsOf(op.output, op.rows.output, op.columns.output),
              sectionsOf(op.winners, op.rows.output, op.columns.output),
              planes * linesPerPlane,
              0,
              0,
              Divider<int64_t>(linesPerPlane),
              Divider<int32_t>(linesPerPlane),
              Divider<int32_t>(lineLength)};
  // So many windows or squares that five or six blocks fill shared memory, or as many lines as fit.
  const int64_t itemsPerBand = op.backward ? 768 : 1024;
  if (op.columns.input > kDefaultSharedBytes) return false;
  for (int64_t lines = std::max<int64_t>(itemsPerBand / lineLength, 2); lines > 0; lines = lines * 3 / 4) {
    // Going forward, a band also spans a row of overlap, or the odd last row of each plane that it leaves.
    const int64_t extraRows = Side > kPoolStride ? 1 : op.rows.input % 2 * divideUp(lines, linesPerPlane);
    const int64_t inputs = (kPoolStride * lines + (op.backward ? 0 : extraRows)) * op.columns.input;
    // With room for the windows that squares at an edge load and ignore.
    const int64_t outputs = op.backward ? (lines + 1) * op.columns.output + 1 : lines * op.columns.output;
    bands.linesPerBand = int(lines);
    bands.stripLength = int(divideUp(lines, std::max<int64_t>(kThreads / lineLength, 1)));
    // Windows at an edge also load the pixel before the first, and ignore it.
    int sharedBytes = kPackBytes;
    const auto reserve = [&](Sections& array, int64_t bytes) {
      array.firstPack = sharedBytes / kPackBytes, array.packs = stagedPacks(bytes);
      sharedBytes += N * array.packs * kPackBytes;
    };
    reserve(bands.input, inputs * sizeof(T));
    reserve(bands.output, outputs * sizeof(T));
    reserve(bands.winners, op.winners ? outputs : 0);
    if (sharedBytes > kDefaultSharedBytes) continue;
    launch(stream, op.backward ? unpoolBands<T, Side> : poolBands<T, Side>,
           {divideUp(bands.linesPerSection, lines), kThreads, sharedBytes}, op, bands);
    return true;
  }
  return false;
}

}  // namespace

bool poolPlanes(Stream& stream, const MaxPool& op, int side) {
  bool launched = false;
  dispatch(Floats{}, op.input.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    launched = side == 2 ? launchBands<T, 2>(stream, op) : launchBands<T, 3>(stream, op);
  });
  return launched;
}

}  // namespace warpstep::cuda
