#include "binding/call.h"

#include <utility>

#ifdef WARPSTEP_WITH_CUDA
#include <nvtx3/nvToolsExt.h>
#endif

namespace warpstep::binding {
namespace {

// The fields of a slot. A slot with no buffer holds a host number in place of the offset.
enum Field { kBuffer, kOffset, kDType, kFlags, kRank, kShape, kStrides = kShape + kMaxRank };
enum Flag { kConjugated = 1, kNegated = 2 };
static_assert(kStrides + kMaxRank == kSlotLength);

// Shows the call by name in Nsight.
struct ProfilerRange {
#ifdef WARPSTEP_WITH_CUDA
  explicit ProfilerRange(const char* name) { nvtxRangePushA(name); }
  ~ProfilerRange() { nvtxRangePop(); }
#else
  explicit ProfilerRange(const char*) {}
#endif
};

}  // namespace

const Export* Export::first = nullptr;

Export::Export(const char* name, void (*body)(Call&)) : name(name), body(body), next(std::exchange(first, this)) {}

int64_t toCount(double value, int64_t limit) {
  require(value >= 0 && value <= double(limit) && value == double(int64_t(value)), "expected a whole number in range");
  return int64_t(value);
}

int64_t times(int64_t a, int64_t b) {
  int64_t product = 0;
  require(!__builtin_mul_overflow(a, b, &product) && product <= kMaxCount, "the sizes are too large");
  return product;
}

Located locate(Environment& environment, const double* fields, int64_t count, uint32_t dtypes) {
  auto& buffer = environment.get<Buffer>(fields[kBuffer]);
  const auto dtype = DType(toCount(fields[kDType], kDTypeCount - 1));
  require(dtypes & only(dtype), "unsupported dtype");
  const int64_t offset = count == 0 ? 0 : toCount(fields[kOffset]), size = sizeOf(dtype);
  require(offset + count <= int64_t(buffer.bytes()) / size, "the view reaches outside its buffer");
  require(reinterpret_cast<uintptr_t>(buffer.data()) % size == 0, "the buffer is not aligned for this dtype");
  return {&buffer, {buffer.data() + offset * size, dtype}};
}

Call::Call(napi_env env, napi_callback_info info) : env_(env), environment_(env_.GetInstanceData<Environment>()) {
  size_t capacity = kMaxArguments;
  void* data = nullptr;
  napi_get_cb_info(env, info, &capacity, arguments_, nullptr, &data);
  name_ = static_cast<const Export*>(data)->name;
  body_ = static_cast<const Export*>(data)->body;
}

napi_value Call::invoke(napi_env env, napi_callback_info info) {
  Call call(env, info);
  const ProfilerRange range(call.name_);
  try {
    call.body_(call);
    return call.result_;
  } catch (const Napi::Error& error) {
    ignoringErrors([&] { error.ThrowAsJavaScriptException(); });
  } catch (...) {
    ignoringErrors([&] { napi_throw(env, call.environment_->toJs(currentError())); });
  }
  return nullptr;
}

Napi::Value Call::value() {
  require(next_ < kMaxArguments, "too many arguments");
  return {env_, arguments_[next_++]};
}

double Call::number() {
  double result = 0;
  require(napi_get_value_double(env_, value(), &result) == napi_ok, "expected a number");
  return result;
}

bool Call::flag() {
  bool result = false;
  require(napi_get_value_bool(env_, value(), &result) == napi_ok, "expected a boolean");
  return result;
}

std::string Call::string() {
  const auto text = value();
  require(text.IsString(), "expected a string");
  return text.As<Napi::String>();
}

uint64_t Call::address() {
  uint64_t result = 0;
  bool exact = false;
  require(napi_get_value_bigint_uint64(env_, value(), &result, &exact) == napi_ok && exact, "expected a 64-bit bigint");
  return result;
}

std::pair<const char*, size_t> Call::bytes() {
  const auto argument = value();
  require(argument.IsTypedArray(), "expected a typed array");
  const auto array = argument.As<Napi::TypedArray>();
  void* data = nullptr;
  napi_get_typedarray_info(env_, array, nullptr, nullptr, &data, nullptr, nullptr);
  return {static_cast<const char*>(data), array.ByteLength()};
}

bool Call::skipAbsent() {
  if (value().IsUndefined()) return true;
  --next_;
  return false;
}

Device& Call::device() { return environment_->device(int(toCount(number() - kCpuIndex, 1024)) + kCpuIndex); }

Stream& Call::stream() {
  stream_ = &object<Stream>();
  if (stream_->isClosed()) throw Error("ERR_DISPOSED", "the stream belongs to a capture that has ended");
  return *stream_;
}

const double* Call::nextSlot() {
  if (!slots_) slots_ = environment_->slots();
  return slots_ + count(kSlotCount - 1) * kSlotLength;
}

Dense Call::use(const Located& located) {
  require(&located.buffer->device() == &stream_->device(), "the view and the stream are on different devices");
  stream_->use(*located.buffer);
  return located.dense;
}

Located Call::denseOnAnyDevice(int64_t count, uint32_t dtypes) {
  return locate(*environment_, nextSlot(), count, dtypes);
}

Dense Call::dense(int64_t count, uint32_t dtypes) { return use(denseOnAnyDevice(count, dtypes)); }

Strided Call::readStrided(uint32_t dtypes, bool written) {
  const double* slot = nextSlot();
  Strided view;
  const int64_t flags = toCount(slot[kFlags], kConjugated | kNegated);
  view.conjugated = flags & kConjugated;
  view.negated = flags & kNegated;
  view.rank = int(toCount(slot[kRank], kMaxRank));
  int64_t size = 1, span = 1;
  for (int dim = 0; dim < view.rank; ++dim) {
    view.shape[dim] = toCount(slot[kShape + dim]);
    view.strides[dim] = toCount(slot[kStrides + dim]);
    require(view.shape[dim] > 0, "an empty view has nothing to launch");
    size = times(size, view.shape[dim]);
    span += times(view.shape[dim] - 1, view.strides[dim]);
  }
  require(!written || size <= span, "the destination repeats an element");
  static_cast<Dense&>(view) = use(locate(*environment_, slot, span, dtypes));
  return view;
}

Strided Call::source(uint32_t dtypes, const Strided& like) {
  const Strided view = readStrided(dtypes, false);
  require(view.rank == like.rank && std::equal(view.shape, view.shape + view.rank, like.shape), "the shapes differ");
  return view;
}

Scalar Call::scalar() {
  const double* slot = nextSlot();
  if (slot[kBuffer] == 0) return {{}, slot[kOffset]};
  return {use(locate(*environment_, slot, 1, Numbers::kMask)), 0};
}

void Call::returnsPromise(const std::function<void(const std::shared_ptr<void>&)>& start,
                          std::function<Napi::Value()> finish) {
  const auto deferred = Napi::Promise::Deferred::New(env_);
  auto failure = std::make_shared<std::optional<Error>>();
  const auto settle = [deferred, failure, finish = std::move(finish), environment = environment_] {
    try {
      if (*failure) throw Error(**failure);
      deferred.Resolve(finish());
    } catch (...) {
      deferred.Reject(environment->toJs(currentError()));
    }
  };
  const auto ticket = environment_->mailbox().ticket(settle, true);
  try {
    start(ticket);
  } catch (...) {
    *failure = currentError();
  }
  returns(deferred.Promise());
}

void Call::returnsAfter(Device& device, const std::function<void(const HostTask&)>& start,
                        std::function<Napi::Value()> finish) {
  const LateError late = noLateError();
  returnsPromise(
      [&](const auto& ticket) { start([ticket, collect = device.faults().collectInto(late)] { collect(); }); },
      [&device, late, finish = std::move(finish)] {
        device.throwLateError(late);
        return finish();
      });
}

}  // namespace warpstep::binding
