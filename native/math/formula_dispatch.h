// Turns a run-time Formula into a call of its `evaluate`. A formula's arity and types are read off its declaration.
#pragma once

#include <utility>

#include "math/elementwise.h"

namespace warpstep {
namespace detail {

template <class Tag, class T, size_t... Input>
WS_INLINE auto evaluateWith(Tag tag, const T* inputs, std::index_sequence<Input...>)
    -> decltype(evaluate(tag, inputs[Input]...)) {
  return evaluate(tag, inputs[Input]...);
}

template <class Tag, class T, int Arity, class = T>
struct IsDefined : std::false_type {};
template <class Tag, class T, int Arity>
struct IsDefined<Tag, T, Arity,
                 decltype(evaluateWith(Tag{}, std::declval<const T*>(), std::make_index_sequence<Arity>{}))>
    : std::true_type {};

template <class T, int Arity, Formula F, class Fn>
WS_INLINE bool visitIfChosen([[maybe_unused]] Formula chosen, [[maybe_unused]] Fn& fn) {
  if constexpr (IsDefined<FormulaTag<F>, T, Arity>::value) {
    if (chosen == F) return fn(FormulaTag<F>{}), true;
  }
  return false;
}

template <class T, int Arity, class Fn, size_t... Code>
WS_INLINE bool visitChosen(Formula chosen, Fn& fn, std::index_sequence<Code...>) {
  return (visitIfChosen<T, Arity, Formula(Code)>(chosen, fn) || ...);
}

using FormulaCodes = std::make_index_sequence<kMemberCount<Formula>>;

}  // namespace detail

template <class Tag, class T, size_t Arity>
WS_INLINE T evaluateOn(Tag tag, const T (&inputs)[Arity]) {
  return detail::evaluateWith(tag, inputs, std::make_index_sequence<Arity>{});
}

// Calls fn(tag), and says whether it did: whether the formula takes `Arity` numbers of type T.
template <class T, int Arity, class Fn>
WS_INLINE bool dispatchFormula(Formula formula, Fn fn) {
  return detail::visitChosen<T, Arity>(formula, fn, detail::FormulaCodes{});
}

}  // namespace warpstep
