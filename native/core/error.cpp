#include "core/error.h"

#include <system_error>

namespace warpstep {

Error currentError() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {"ERR_OUT_OF_MEMORY", "out of host memory"};
  } catch (const std::system_error& error) {
    return {"ERR_DEVICE_UNAVAILABLE", error.what()};
  } catch (const std::exception& error) {
    return {"ERR_INVALID_ARGUMENT", error.what()};
  }
}

}  // namespace warpstep
