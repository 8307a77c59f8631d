#pragma once

#include "binding/call.h"
#include "core/table.h"

namespace warpstep::binding {

// Reads a table that JavaScript wrote as one Float64Array, a row per entry.
class TableRows {
 public:
  TableRows(Call& call, Resource& table) : environment_(call.environment()), stream_(call.stream()), table_(table) {
    const auto rows = call.value();
    require(rows.IsTypedArray() && rows.As<Napi::TypedArray>().TypedArrayType() == napi_float64_array,
            "expected a Float64Array");
    const auto numbers = rows.As<Napi::Float64Array>();
    numbers_.assign(numbers.Data(), numbers.Data() + numbers.ElementLength());
  }

  Stream& stream() const { return stream_; }
  bool more() const { return next_ < numbers_.size(); }
  int64_t count(int64_t limit = kMaxCount) { return toCount(*take(1), limit); }

  // Three numbers, as in a slot; a handle of 0 stands for a tensor that was left out.
  Dense optionalDense(int64_t size, uint32_t dtypes) {
    const double* fields = take(3);
    if (fields[0] == 0) return {};
    const Located located = locate(environment_, fields, size, dtypes);
    require(&located.buffer->device() == &stream_.device(), "the view and the stream are on different devices");
    table_.addMember(*located.buffer);
    return located.dense;
  }

  Dense dense(int64_t size, uint32_t dtypes) {
    const Dense result = optionalDense(size, dtypes);
    require(bool(result), "expected a view");
    return result;
  }

 private:
  const double* take(size_t count) {
    require(next_ + count <= numbers_.size(), "the last row is cut short");
    next_ += count;
    return &numbers_[next_ - count];
  }

  Environment& environment_;
  Stream& stream_;
  Resource& table_;
  std::vector<double> numbers_;
  size_t next_ = 0;
};

}  // namespace warpstep::binding
