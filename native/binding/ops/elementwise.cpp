#include "core/ops/elementwise.h"

#include "binding/call.h"

namespace warpstep::binding {

WS_EXPORT_ENUM(Formula);

// A comparison sees a number as the tensor's dtype would hold it, so that a float16 0.1 equals 0.1.
static double roundedTo(DType dtype, double number) {
  if (Floats::has(dtype))
    dispatch(Floats{}, dtype, [&](auto tag) { number = convert<double>(convert<WS_TYPE(tag)>(number)); });
  return number;
}

WS_EXPORT(elementwise) {
  call.stream();
  Elementwise op;
  op.formula = call.choice<Formula>();
  op.dtype = call.choice<DType>();
  // A bit for each input, under a leading 1 that gives their number.
  const int64_t signature = call.count((2 << kMaxArity) - 1);
  require(signature > 1, "a formula needs an input");
  op.arity = 63 - __builtin_clzll(signature);
  op.dispatchSignature([&](auto zero, auto arity) {
    using W = decltype(zero);
    require(dispatchFormula<W, arity()>(op.formula, [](auto) {}), "the formula does not take these inputs");
    op.out = call.destination(ElementsFor<W>::kMask);
    for (int i = 0; i < arity(); ++i) {
      if (signature >> i & 1)
        op.scalars[i] = call.scalar();
      else
        op.views[i] = call.source(ElementsFor<W>::kMask, op.out);
      double& number = op.scalars[i].value;
      require(std::is_floating_point_v<W> || std::abs(number) <= double(kMaxCount), "the scalar is out of range");
      if (op.out.dtype == DType::Bool) number = roundedTo(op.dtype, number);
    }
  });
  call.submit(op);
}

}  // namespace warpstep::binding
