#include "core/fault.h"

#include <cstring>
#include <utility>

namespace warpstep {
namespace {

void add(std::optional<Error>& late, const Error& error) {
  if (!late) {
    late = error;
    return;
  }
  const std::string message = late->what(), label = std::string("\nAlso ") + error.code() + ": ";
  if (strcmp(late->code(), error.code()) != 0 && message.find(label) == std::string::npos)
    late = Error(late->code(), message + label + error.what());
}

}  // namespace

Faults::Faults(std::shared_ptr<void> record) : record_(std::move(record)) { *this->record() = {}; }

void Faults::report(const Error& error, Told told) {
  std::lock_guard lock(mutex_);
  for (const Report& earlier : reports_) {
    if (earlier.told == told && !earlier.condition) return;
  }
  reports_.push_back({error, std::move(told), nullptr});
}

void Faults::reportOnceSet(std::shared_ptr<const int32_t> flag, const Error& error, Told told) {
  std::lock_guard lock(mutex_);
  reports_.push_back({error, std::move(told), std::move(flag)});
}

std::function<void()> Faults::collectInto(LateError late) {
  return [this, late = std::move(late)] {
    std::lock_guard lock(mutex_);
    takeAll(*late);
  };
}

void Faults::takeAll(std::optional<Error>& late) {
  FaultRecord& fault = *record();
  if (__atomic_load_n(&fault.state, __ATOMIC_ACQUIRE) == FaultRecord::Filled) {
    add(late, describe(fault));
    __atomic_store_n(&fault.state, FaultRecord::Empty, __ATOMIC_RELEASE);
  }
  reports_.remove_if([&](const Report& report) {
    const auto& [error, told, condition] = report;
    if (condition && !__atomic_load_n(condition.get(), __ATOMIC_ACQUIRE)) return condition.use_count() == 1;
    if (!told || !told->exchange(true)) add(late, error);
    return true;
  });
}

}  // namespace warpstep
