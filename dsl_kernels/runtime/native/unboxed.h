// A shortcut in front of the boxed hook, for the C++ signatures of the ops that jobs call most.
//
// A model runs so much other code between two calls of an op that the hook's code and data have
// left the CPU's caches. Boxing, a lookup and unboxing then take several microseconds. The shortcut
// hashes the arguments as they are, and hands a call that was declined before straight to stock.
#pragma once

#include <ATen/core/op_registration/infer_schema.h>
#include <torch/library.h>

#include <optional>
#include <tuple>

#include "boxed.h"

namespace dsl_kernels {

// `Kernel` offers only a boxed call. An explicit instantiation may name its private members.
const c10::KernelFunction& function_of(const Kernel& kernel);
bool is_registered(const Kernel& kernel);

template <auto Function, auto Token>
struct MembersOfKernel {
  friend const c10::KernelFunction& function_of(const Kernel& kernel) { return kernel.*Function; }
  friend bool is_registered(const Kernel& kernel) { return (kernel.*Token)->isValid(); }
};
template struct MembersOfKernel<&Kernel::kernel_, &Kernel::token_>;

template <typename Function>
class UnboxedHook;

template <typename Result, typename... Arguments>
class UnboxedHook<Result(Arguments...)> {
 public:
  // Whether this is the op's signature. Only PyTorch's own ops are sure to have one in C++.
  static bool fits(const c10::OperatorHandle& op) try {
    const auto own = c10::inferFunctionSchemaFlattenedReturns<Result(Arguments...)>();
    if (op.operator_name().getNamespace() != "aten") return false;
    if (c10::findSchemaDifferences(own, op.schema())) return false;
    op.typed<Result(Arguments...)>();
    return true;
  } catch (const c10::Error&) {
    return false;
  }

  explicit UnboxedHook(const Neighbours& around)
      : around_(around), op_(around.python.opHandle().typed<Result(Arguments...)>()) {}

  Result operator()(c10::DispatchKeySet keys, Arguments... arguments) {
    const auto& below = around_.below;
    if ((below && !is_registered(*below)) || !goes_to_stock(keys, arguments...)) [[unlikely]] {
      return call_boxed(keys, arguments...);
    }
    if (!below) return op_.redispatch(keys & kLowerKeys, arguments...);
    return function_of(*below).template call<Result, Arguments...>(op_, keys, arguments...);
  }

 private:
  // Also counts the call, as the boxed hook would.
  bool goes_to_stock(c10::DispatchKeySet keys, const Arguments&... arguments) const {
    const Table::Mode mode = around_.table.mode.load(std::memory_order_acquire);
    if (mode == Table::kPassOn) return true;
    if (!around_.filter.passes(keys)) return around_.ignores(keys);
    Fingerprint call;
    if (mode == Table::kAskPython || !call.read_call(arguments...)) return false;
    Counter* const counter = around_.table.declined.find(call.key());
    if (counter) ++*counter;
    return counter;
  }

  [[gnu::noinline]] Result call_boxed(c10::DispatchKeySet keys, const Arguments&... arguments) {
    c10::Stack stack = c10::impl::boxArgs<Arguments...>(arguments...);
    boxed_(op_, keys, &stack);
    return c10::impl::PopResult<Result>::call(stack);
  }

  const Neighbours around_;
  const c10::TypedOperatorHandle<Result(Arguments...)> op_;
  BoxedHook boxed_{around_};
};

// The hook for the first of these signatures that is the op's, or else the boxed hook alone.
template <typename... Functions>
torch::CppFunction hook_among(const Neighbours& around) {
  std::optional<torch::CppFunction> hook;
  const auto try_one = [&]<typename Function>() {
    using Hook = UnboxedHook<Function>;
    if (!hook && Hook::fits(around.python.opHandle())) hook.emplace(Hook(around));
  };
  (try_one.template operator()<Functions>(), ...);
  if (hook) return std::move(*hook);
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<BoxedHook>(around));
}

// Each signature adds about a second to the hook's build.
inline torch::CppFunction make_hook(const Neighbours& around) {
  using at::Tensor, c10::SymInt, c10::SymIntArrayRef, std::optional, std::tuple;
  using In = const Tensor&;
  using MaybeIn = const optional<Tensor>&;
  using Number = const c10::Scalar&;
  return hook_among<
      Tensor(In, In),                                                     // as of mm and minimum
      Tensor(In, In, In, Number, Number),                                 // addmm
      Tensor(In, int64_t, bool),                                          // _softmax
      Tensor(In, int64_t, optional<c10::ScalarType>),                     // softmax and cumsum
      Tensor(In, In, In, MaybeIn, double, bool, optional<double>, bool),  // attention
      tuple<Tensor, Tensor>(In, SymInt, int64_t, bool, bool),             // topk
      tuple<Tensor, Tensor, Tensor>(In, SymIntArrayRef, MaybeIn, MaybeIn, double)  // layer norm
      >(around);
}

}  // namespace dsl_kernels
