// Reads a call's arguments in order. TypeScript has already checked them and words the errors that users see; the
// checks here only make sure that no call can touch memory outside a live buffer.
#pragma once

#include "binding/environment.h"
#include "cpu/runtime/stream.h"
#include "math/operand.h"
#ifdef WARPSTEP_WITH_CUDA
#include "cuda/runtime/stream.h"
#endif

namespace warpstep::binding {

constexpr int64_t kMaxCount = int64_t(1) << 53;

int64_t toCount(double value, int64_t limit = kMaxCount);
// Refuses a product above kMaxCount.
int64_t times(int64_t a, int64_t b);

// `count` elements that lie inside `buffer`.
struct Located {
  Buffer* buffer;
  Dense dense;
};
// `fields` holds a buffer's handle, an offset in elements and a dtype.
Located locate(Environment& environment, const double* fields, int64_t count, uint32_t dtypes);

constexpr uint32_t only(DType dtype) { return 1u << int(dtype); }

class Call {
 public:
  Call(napi_env env, napi_callback_info info);

  Napi::Env env() const { return env_; }
  Environment& environment() const { return *environment_; }

  Napi::Value value();
  double number();
  int64_t count(int64_t limit = kMaxCount) { return toCount(number(), limit); }
  bool flag();
  std::string string();
  uint64_t address();
  // The bytes of a typed array, valid until JavaScript runs again.
  std::pair<const char*, size_t> bytes();
  // Skips the next argument if it is undefined.
  bool skipAbsent();
  template <class Enum>
  Enum choice() {
    return Enum(count(kMemberCount<Enum> - 1));
  }
  template <class T>
  T& object() {
    return environment_->get<T>(number());
  }
  Device& device();

  // An op's first argument. Every view after it must be on its device, and is kept alive for it.
  Stream& stream();
  Dense dense(int64_t count, uint32_t dtypes);
  Dense optionalDense(int64_t count, uint32_t dtypes) { return skipAbsent() ? Dense{} : dense(count, dtypes); }
  Located denseOnAnyDevice(int64_t count, uint32_t dtypes);
  Strided destination(uint32_t dtypes) { return readStrided(dtypes, true); }
  Strided source(uint32_t dtypes) { return readStrided(dtypes, false); }
  // Of the shape of `like`.
  Strided source(uint32_t dtypes, const Strided& like);
  Scalar scalar();
  FaultSink faults() const { return stream_->device().faults().sink(); }

  // Queues an op (see core/ops/op.h) on the call's stream.
  template <class Op>
  void submit(const Op& op) {
    if (stream_->device().isCpu()) return static_cast<cpu::Stream*>(stream_)->enqueue([op] { op.runOnCpu(); });
#ifdef WARPSTEP_WITH_CUDA
    cuda::activate(stream_->device().index());
    op.runOnCuda(*static_cast<cuda::Stream*>(stream_));
#endif
  }

  void returns(napi_value result) { result_ = result; }
  void returnsNumber(double result) { result_ = Napi::Number::New(env_, result); }
  void returnsHandle(std::shared_ptr<Object> object) { returnsNumber(environment_->add(std::move(object))); }
  // Returns a promise. `start` hands copies of a ticket to queued work; once all are dropped, `finish` settles it.
  void returnsPromise(const std::function<void(const std::shared_ptr<void>& ticket)>& start,
                      std::function<Napi::Value()> finish);

  // The same for a read of `device`: `start` runs the task at the end of the work, and a late error rejects.
  void returnsAfter(Device& device, const std::function<void(const HostTask&)>& start,
                    std::function<Napi::Value()> finish);

  // The Node-API callback of every function.
  static napi_value invoke(napi_env env, napi_callback_info info);

 private:
  static constexpr size_t kMaxArguments = 24;
  const double* nextSlot();
  Dense use(const Located& located);
  Strided readStrided(uint32_t dtypes, bool written);

  Napi::Env env_;
  Environment* environment_;
  const char* name_;
  void (*body_)(Call&);
  napi_value arguments_[kMaxArguments];
  size_t next_ = 0;
  const double* slots_ = nullptr;
  Stream* stream_ = nullptr;
  napi_value result_ = nullptr;
};

// A function of the addon. Each is declared in binding.d.ts.
struct Export {
  Export(const char* name, void (*body)(Call&));
  static const Export* first;

  const char* name;
  void (*body)(Call&);
  const Export* next;
};

// The members of each exported enum, by the enum's name.
inline std::map<std::string, const char*>& exportedEnums() {
  static std::map<std::string, const char*> enums;
  return enums;
}

#define WS_EXPORT_ENUM(Name) \
  static const bool exported##Name = exportedEnums().emplace(#Name, memberNames(Name{})).second

#define WS_EXPORT(name)                                \
  static void name##Body(Call& call);                  \
  static const Export name##Export(#name, name##Body); \
  static void name##Body(Call& call)

}  // namespace warpstep::binding
