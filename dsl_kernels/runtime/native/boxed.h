// The hook for any op: it takes a call's arguments boxed, on a stack.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <atomic>
#include <optional>
#include <utility>

#include "table.h"

namespace dsl_kernels {

using Kernel = c10::SafeKernelFunction;

struct Asking {
  Table* table = nullptr;
  const Question* question = nullptr;
};

inline thread_local Asking asking;

// As in `bypass.py`. The count spares nearly every call the cost of reading a thread's own storage.
inline thread_local bool is_bypassed = false;
inline std::atomic<int> bypassed_threads = 0;

// Lets the Python hook see which question this thread has, or that it has none.
class AskingScope {
 public:
  explicit AskingScope(Asking own) : table_(own.table), outer_(std::exchange(asking, own)) {
    if (table_) ++table_->open_questions;
  }
  ~AskingScope() {
    if (table_) --table_->open_questions;
    asking = outer_;
  }

 private:
  Table* const table_;
  const Asking outer_;
};

// A call may be routed if its dispatch keys masked by `telling` equal `wanted`, which makes it
// plain, and its thread is not bypassed.
struct Filter {
  uint64_t telling, wanted;

  bool passes(c10::DispatchKeySet keys) const {
    return (keys.raw_repr() & telling) == wanted && !(bypassed_threads && is_bypassed);
  }
};

// Where an op has no kernel beneath the hook, the hook's key is `BackendSelect`.
constexpr c10::DispatchKeySet kLowerKeys(
    c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);

enum class Role {  // as in `table.py`
  kOverride,      // A call that is not launched goes on to the kernel beneath.
  kWithBackward,  // The same, but Python decides under a dispatch mode, which may be a checkpoint.
  kDirect,        // A call that is not launched returns nothing, and its function falls back.
  kNoFormula,     // A call that needs gradients goes on too, to the op's autograd formula.
};

// What a hook consults, and the kernels that it passes calls to.
struct Neighbours {
  Table& table;
  Role role;
  Filter filter;
  std::optional<Kernel> below;
  Kernel python;

  // Whether a call that is not plain goes straight on.
  bool ignores(c10::DispatchKeySet keys) const {
    return role != Role::kWithBackward || !keys.has(c10::DispatchKey::Python) ||
           !c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Python);
  }
};

// PyTorch gives no named tensor to a kernel in Python. Its later releases have none.
bool has_names(const auto& tensor) {
  if constexpr (requires { tensor.has_names(); }) {
    return tensor.defined() && tensor.has_names();
  } else {
    return false;
  }
}

class BoxedHook final : public c10::OperatorKernel {
 public:
  explicit BoxedHook(const Neighbours& around)
      : around_(around), arity_(around.python.opHandle().schema().arguments().size()) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const Table::Mode mode = around_.table.mode.load(std::memory_order_acquire);
    if (mode == Table::kPassOn) return pass_on(op, keys, stack);
    if (!around_.filter.passes(keys)) {
      return around_.ignores(keys) ? pass_on(op, keys, stack) : leave_to_python(op, keys, stack);
    }
    Question question;
    Signature& signature = question.signature;
    const bool is_read = signature.read_call(torch::jit::last(*stack, arity_));
    if (around_.role == Role::kNoFormula && (!is_read || signature.needs_gradients())) {
      return pass_on(op, keys, stack);
    }
    if (mode == Table::kAskPython || !is_read) return leave_to_python(op, keys, stack);
    const auto answer = around_.table.find(question);
    if (!answer) return leave_to_python(op, keys, stack, {&around_.table, &question});
    if (!answer->counter) return call_python(op, keys, stack);
    if (!answer->launch) return pass_on(op, keys, stack, answer->counter);
    if (!answer->launch->run(*stack, arity_, signature.inputs)) return call_python(op, keys, stack);
    ++*answer->counter;
  }

 private:
  void pass_on(
      const c10::OperatorHandle& op,
      c10::DispatchKeySet keys,
      c10::Stack* stack,
      Counter* counter = nullptr) {
    if (counter) ++*counter;
    if (around_.role == Role::kDirect) {
      torch::jit::drop(*stack, arity_);
      return stack->resize(stack->size() + op.schema().returns().size());
    }
    if (!around_.below) return op.redispatchBoxed(keys & kLowerKeys, stack);
    if (call_unless_removed(*around_.below, op, keys, stack)) return;
    // The kernel below was another library's override, and has been removed. The Python hook will
    // attach us again on top of the current kernel.
    if (counter) --*counter;
    call_python(op, keys, stack);
  }

  void leave_to_python(
      const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack, Asking own = {}) {
    for (const c10::IValue& each : torch::jit::last(*stack, arity_)) {
      if (each.isTensor() && has_names(each.toTensor())) return pass_on(op, keys, stack);
    }
    call_python(op, keys, stack, own);
  }

  void call_python(
      const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack, Asking own = {}) {
    AskingScope scope(own);
    // This kernel is always removed before the Python hook, so redispatching cannot recurse here.
    if (!call_unless_removed(around_.python, op, keys, stack)) op.redispatchBoxed(keys, stack);
  }

  // Returns false if the kernel has been removed. PyTorch has no way to check that before the call.
  static bool call_unless_removed(
      const Kernel& kernel,
      const c10::OperatorHandle& op,
      c10::DispatchKeySet keys,
      c10::Stack* stack) {
    try {
      kernel.callBoxed(op, keys, stack);
    } catch (const c10::Error& error) {
      if (error.msg().ends_with("has been invalidated " + kernel.debug())) return false;
      throw;
    }
    return true;
  }

  const Neighbours around_;
  const size_t arity_;
};

}  // namespace dsl_kernels
