#include "core/ops/adam.h"

#include "binding/table_rows.h"

namespace warpstep::binding {
namespace {

constexpr int64_t kMaxGroups = 1 << 20;
constexpr uint32_t kDouble = only(DType::Float64);

struct AdamTable : Table<AdamEntry> {
  int32_t groupCount = 1;
  bool anyNarrow = false, anyWide = false;

  AdamTensors tensors(Stream& stream) { return {view(stream), anyNarrow, anyWide}; }
};

AdamEntry readEntry(TableRows& rows) {
  const int64_t size = rows.count();
  const Dense value = rows.dense(size, Floats::kMask), grad = rows.dense(size, Floats::kMask);
  const Dense m = rows.dense(size, WideFloats::kMask), v = rows.dense(size, only(m.dtype));
  const Dense master = rows.optionalDense(size, only(DType::Float32)),
              copy = rows.optionalDense(size, AdamCopies::kMask);
  require(!master || sizeOf(value.dtype) == 2, "only a 16-bit value has a master");
  bool wide = false, aligned = true;
  for (const Dense& array : {value, grad, m, v, master, copy}) {
    wide |= array.dtype == DType::Float64;
    aligned &= reinterpret_cast<uintptr_t>(array.data) % std::min(16, 4 * sizeOf(array.dtype)) == 0;
  }
  const auto group = int32_t(rows.count(kMaxGroups - 1)), position = int32_t(rows.count(INT32_MAX - 1));
  return {value.data, grad.data, m.data,      v.data,     master.data, copy.data,  size, 0,
          group,      position,  value.dtype, grad.dtype, m.dtype,     copy.dtype, wide, aligned};
}

AdamRule readRule(Call& call) { return {call.choice<AdamVariant>(), call.flag()}; }

template <class Record>
Record* readRecords(Call& call, int64_t count) {
  return call.dense(count * (sizeof(Record) / sizeof(double)), kDouble).as<Record>();
}

AdamState readState(Call& call, const AdamTable& table) {
  const auto groupCount = int32_t(call.count(kMaxGroups));
  require(groupCount >= table.groupCount, "the table names more parameter groups than were given");
  return {groupCount, readRecords<AdamGroup>(call, groupCount), call.dense(1, WideFloats::kMask),
          call.dense(sizeof(AdamFlags) / sizeof(int32_t), only(DType::Int32)).as<AdamFlags>()};
}

}  // namespace

WS_EXPORT_ENUM(AdamVariant);
WS_EXPORT_ENUM(AdamAction);
WS_EXPORT_ENUM(AdamCounters);
WS_EXPORT_ENUM(AdamGroup);
WS_EXPORT_ENUM(AdamFlags);

WS_EXPORT(createAdamTable) {
  auto table = std::make_shared<AdamTable>();
  TableRows rows(call, *table);
  std::vector<AdamEntry> entries;
  while (rows.more()) {
    const AdamEntry& entry = entries.emplace_back(readEntry(rows));
    table->groupCount = std::max(table->groupCount, entry.group + 1);
    if (entry.size > 0) (entry.wide ? table->anyWide : table->anyNarrow) = true;
  }
  table->upload(rows.stream(), std::move(entries));
  call.returnsHandle(table);
}

WS_EXPORT(adamMeasure) {
  Stream& stream = call.stream();
  auto& table = call.object<AdamTable>();
  call.submit(AdamMeasure{table.tensors(stream), readState(call, table), readRecords<double>(call, 1)});
}

WS_EXPORT(adamOptimizerStep) {
  Stream& stream = call.stream();
  auto& table = call.object<AdamTable>();
  const AdamControl control{readState(call, table),
                            readRule(call),
                            readRecords<AdamCounters>(call, 1),
                            call.number(),
                            call.count(),
                            call.flag(),
                            call.flag(),
                            call.optionalDense(1, only(DType::Int32)).as<int32_t>(),
                            call.faults()};
  call.submit(AdamOptimizerStep{table.tensors(stream), control, call.optionalDense(1, kDouble).as<double>()});
}

WS_EXPORT(adamSingleStep) {
  Stream& stream = call.stream();
  auto& table = call.object<AdamTable>();
  require(table.groupCount == 1, "a single step has one parameter group");
  const AdamRequest request{call.choice<AdamAction>(),
                            readRule(call),
                            {0, call.number(), call.number(), call.number(), call.number()},
                            call.scalar(),
                            call.scalar(),
                            call.scalar(),
                            call.optionalDense(1, only(DType::Int32)),
                            call.faults()};
  call.submit(AdamSingleStep{table.tensors(stream), request});
}

}  // namespace warpstep::binding
