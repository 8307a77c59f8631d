#include <nvrtc.h>

#include "cuda/libraries/nvrtc.h"
#include "same.h"

SAME(Nvrtc::kSuccess, NVRTC_SUCCESS);
SAME(Nvrtc::kCompilationError, NVRTC_ERROR_COMPILATION);
