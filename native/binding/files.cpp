// Writes to a file in the order of a CPU stream.
#include <fcntl.h>
#include <unistd.h>

#include "binding/call.h"

namespace warpstep::binding {
namespace {

// Has a descriptor of its own, so that queued writes cannot land in whatever file next gets the caller's number.
struct Output {
  const int descriptor;
  std::atomic<int> error;

  explicit Output(int borrowed) : descriptor(fcntl(borrowed, F_DUPFD_CLOEXEC, 0)), error(descriptor < 0 ? errno : 0) {}
  ~Output() {
    if (descriptor >= 0) ::close(descriptor);
  }

  void write(const char* data, int64_t bytes, int64_t position) {
    for (int64_t done = 0; done < bytes && error == 0;) {
      const ssize_t written = pwrite(descriptor, data + done, bytes - done, position + done);
      if (written > 0)
        done += written;
      else if (written == 0 || errno != EINTR)
        error = written == 0 ? EIO : errno;
    }
  }
};

struct File : Object {
  std::shared_ptr<Output> output;
};

// A worker that is terminated runs no more JavaScript, but its objects are still closed.
struct PartialFile : Object {
  std::string path;

  void close() override { unlink(path.c_str()); }
};

}  // namespace

WS_EXPORT(ownPartialFile) {
  auto file = std::make_shared<PartialFile>();
  file->path = call.string().c_str();
  const std::string ending = ".partial";
  require(file->path.size() > ending.size() && file->path.substr(file->path.size() - ending.size()) == ending,
          "expected the path of a partial file");
  call.returnsHandle(file);
}

WS_EXPORT(wrapFile) {
  auto file = std::make_shared<File>();
  file->output = std::make_shared<Output>(int(call.count(INT32_MAX)));
  call.returnsHandle(file);
}

WS_EXPORT(writeFile) {
  Stream& stream = call.stream();
  require(stream.device().isCpu() && !stream.capturing(), "files are written from a real CPU stream");
  const auto output = call.object<File>().output;
  const int64_t position = call.count(), bytes = call.count();
  const char* data = call.dense(bytes, only(DType::UInt8)).as<char>();
  static_cast<cpu::Stream&>(stream).enqueue([=] { output->write(data, bytes, position); });
}

WS_EXPORT(fileError) { call.returnsNumber(call.object<File>().output->error); }

}  // namespace warpstep::binding
