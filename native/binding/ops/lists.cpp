#include "core/ops/lists.h"

#include "binding/table_rows.h"

namespace warpstep::binding {
namespace {

struct ListTable : Table<ListEntry> {
  int64_t flatSize = 0;
  bool allPartnered = true, narrow = true;
  uint32_t dtypes = 0;
};

bool isNarrow(const Dense& array) { return !array || sizeOf(array.dtype) <= 2; }

}  // namespace

WS_EXPORT(createList) {
  auto table = std::make_shared<ListTable>();
  TableRows rows(call, *table);
  std::vector<ListEntry> entries;
  while (rows.more()) {
    const int64_t size = rows.count();
    const ListEntry entry{rows.dense(size, AnyType::kMask),
                          rows.optionalDense(size, AnyType::kMask),
                          rows.optionalDense(1, only(DType::Float64)).as<double>(),
                          rows.count(),
                          size,
                          0};
    table->flatSize = std::max(table->flatSize, entry.flatOffset + size);
    table->allPartnered &= bool(entry.partner);
    table->narrow &= isNarrow(entry.tensor) && isNarrow(entry.partner);
    table->dtypes |= only(entry.tensor.dtype);
    entries.push_back(entry);
  }
  table->upload(rows.stream(), std::move(entries));
  call.returnsHandle(table);
}

WS_EXPORT(copyList) {
  Stream& stream = call.stream();
  auto& table = call.object<ListTable>();
  const Dense flat = call.optionalDense(table.flatSize, AnyType::kMask);
  const CopyList op{table.view(stream), flat, call.flag(), call.optionalDense(1, only(DType::Int32)),
                    table.narrow && isNarrow(flat)};
  require(op.flat || table.allPartnered, "expected a flat array");
  if (op.table.chunkCount > 0) call.submit(op);
}

WS_EXPORT(zeroList) {
  Stream& stream = call.stream();
  const ZeroList op{call.object<ListTable>().view(stream)};
  if (op.table.chunkCount > 0) call.submit(op);
}

WS_EXPORT(checkFinite) {
  Stream& stream = call.stream();
  auto& table = call.object<ListTable>();
  require(!(table.dtypes & ~CheckedFloats::kMask), "unsupported dtype");
  const CheckFinite op{table.view(stream), call.count(), call.dense(1, only(DType::Int32)), call.flag()};
  require(op.stride > 0, "expected a positive stride");
  call.submit(op);
}

}  // namespace warpstep::binding
