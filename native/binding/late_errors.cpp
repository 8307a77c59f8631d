#include "binding/call.h"
#include "core/latch.h"

namespace warpstep::binding {

// For the end of a script, where no promise can settle any more.
WS_EXPORT(throwLateErrors) {
  Device& device = call.device();
  const std::chrono::milliseconds patience(call.count(INT32_MAX));
  const auto finished = std::make_shared<Latch>();
  // The last stream to drop its copy opens the latch.
  device.afterOutstandingWork([ticket = std::shared_ptr<void>(nullptr, [finished](void*) { finished->open(); })] {});
  finished->waitFor(patience);
  const LateError late = noLateError();
  device.faults().collectInto(late)();
  if (*late) throw Error(**late);
}

}  // namespace warpstep::binding
