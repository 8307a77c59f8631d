// Users' own kernels. Like wrapPointer, these trust their caller: a kernel can reach any memory.
#include <cstring>

#include "binding/call.h"
#include "cuda/libraries/nvrtc.h"
#ifdef WARPSTEP_WITH_CUDA
#include "cuda/user_kernel.h"
#endif

namespace warpstep::binding {

WS_EXPORT(nvrtcVersion) { call.returnsNumber(cuda::Nvrtc::load().version()); }

WS_EXPORT(compileKernel) {
  const std::string source = call.string(), name = call.string();
  const std::string image = cuda::Nvrtc::load().compile(source, name, int(call.count(9999)));
  call.returns(Napi::Buffer<char>::Copy(call.env(), image.data(), image.size()));
}

WS_EXPORT(loadKernel) {
  [[maybe_unused]] const Device& device = call.device();
  require(!device.isCpu(), "a kernel needs a GPU");
#ifdef WARPSTEP_WITH_CUDA
  const std::string symbol = call.string(), name = call.string();
  const auto [image, bytes] = call.bytes();
  call.returnsHandle(std::make_shared<cuda::UserKernel>(device.index(), std::string(image, bytes), symbol, name));
#endif
}

WS_EXPORT(launchKernel) {
  Stream& stream = call.stream();
  require(!stream.device().isCpu(), "a kernel needs a GPU");
#ifdef WARPSTEP_WITH_CUDA
  const auto& kernel = call.object<cuda::UserKernel>();
  cuda::UserKernel::Grid grid{};
  for (unsigned& blocks : grid.blocks) blocks = unsigned(call.count(INT32_MAX));
  for (unsigned& threads : grid.threads) threads = unsigned(call.count(1024));
  grid.sharedBytes = int(call.count(INT32_MAX));

  struct Row {
    // Its buffer, offset and dtype. With a buffer of 0 the pointer is null.
    double view[3], count;
  };
  const auto [rows, rowBytes] = call.bytes();
  const auto [numbers, numberBytes] = call.bytes();
  // Each of the kernel's arguments lies at the start of a cell: the pointers, and then the numbers.
  std::vector<uint64_t> cells(rowBytes / sizeof(Row) + numberBytes / sizeof(uint64_t));
  size_t next = 0;
  for (; next < rowBytes / sizeof(Row); ++next) {
    Row row;
    memcpy(&row, rows + next * sizeof row, sizeof row);
    if (row.view[0] == 0) continue;
    const Located located = locate(call.environment(), row.view, toCount(row.count), AnyType::kMask);
    require(&located.buffer->device() == &stream.device(), "the view and the stream are on different devices");
    stream.use(*located.buffer);
    cells[next] = reinterpret_cast<uint64_t>(located.dense.data);
  }
  if (next < cells.size()) memcpy(&cells[next], numbers, (cells.size() - next) * sizeof(uint64_t));
  std::vector<void*> arguments;
  for (uint64_t& cell : cells) arguments.push_back(&cell);
  kernel.launch(static_cast<cuda::Stream&>(stream), grid, arguments.data());
#endif
}

}  // namespace warpstep::binding
