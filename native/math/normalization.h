// One element of the gradients of softmax and layer norm, given the sums over its row.
#pragma once

#include "math/fast.h"
#include "math/number.h"

namespace warpstep {

// The GPU's quick exponential is far more accurate than a 16-bit T can show.
template <class T>
WS_INLINE Wide<T> expFor(Wide<T> x) {
  return kIsNarrowFloat<T> ? fast::exp(x) : exp(x);
}

// What softmax's gradient sums over a row.
template <class W>
WS_INLINE W softmaxGradientTerm(bool logarithm, W grad, W y) {
  return logarithm ? grad : grad * y;
}

template <class T, class W>
WS_INLINE W softmaxGradient(bool logarithm, W grad, W y, W sumOfTerms) {
  return logarithm ? grad - expFor<T>(y) * sumOfTerms : y * (grad - sumOfTerms);
}

template <class W>
struct RowStatistics {
  W mean, inverseDeviation;

  WS_INLINE W normalize(W x) const { return (x - mean) * inverseDeviation; }

  // `grad` is with respect to the normalized value. The means are over the row, of grad and of grad * normalized.
  WS_INLINE W gradient(W grad, W normalized, W meanGrad, W meanProduct) const {
    return (grad - meanGrad - normalized * meanProduct) * inverseDeviation;
  }
};

}  // namespace warpstep
