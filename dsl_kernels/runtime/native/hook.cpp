// A kernel that sits on top of a Python hook in the dispatcher, and handles the calls that Python
// has already decided. It knows no op, and decides nothing. `library.py` declares the C functions.

#include <ATen/core/dispatch/Dispatcher.h>
#include <pthread.h>
#include <torch/library.h>
#include <unistd.h>

#include <optional>
#include <utility>

#include "table.h"

namespace dsl_kernels {
namespace {

using Kernel = c10::SafeKernelFunction;

struct Asking {
  Table* table = nullptr;
  const Question* question = nullptr;
};

thread_local Asking asking;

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

// A call is plain, and so may be routed, if its dispatch keys masked by `telling` equal `wanted`.
struct Filter {
  uint64_t telling, wanted;
};

class Hook final : public c10::OperatorKernel {
 public:
  Hook(Table& table, const Kernel& python, const Kernel* below, Filter filter)
      : table_(table),
        python_(python),
        below_(below ? std::optional(*below) : std::nullopt),
        filter_(filter),
        arity_(python.opHandle().schema().arguments().size()) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const Table::Mode mode = table_.mode.load(std::memory_order_acquire);
    if (mode == Table::kPassOn || (keys.raw_repr() & filter_.telling) != filter_.wanted) {
      return pass_on(op, keys, stack);
    }
    Question question;
    if (mode == Table::kAskPython || !question.signature.read(torch::jit::last(*stack, arity_))) {
      return call_python(op, keys, stack);
    }
    const auto answer = table_.find(question);
    if (!answer) return call_python(op, keys, stack, {&table_, &question});
    if (!answer->counter) return call_python(op, keys, stack);
    if (!answer->launch) return pass_on(op, keys, stack, answer->counter.get());
    if (!answer->launch->run(*stack, arity_)) return call_python(op, keys, stack);
    ++*answer->counter;
  }

 private:
  void pass_on(
      const c10::OperatorHandle& op,
      c10::DispatchKeySet keys,
      c10::Stack* stack,
      std::atomic<int64_t>* counter = nullptr) {
    if (counter) ++*counter;
    if (!below_) {  // The op had no kernel at this key, which is then `BackendSelect`.
      constexpr c10::DispatchKeySet lower(
          c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
      return op.redispatchBoxed(keys & lower, stack);
    }
    if (call_unless_removed(*below_, op, keys, stack)) return;
    // The kernel below was another library's override, and has been removed. The Python hook will
    // attach us again on top of the current kernel.
    if (counter) --*counter;
    call_python(op, keys, stack);
  }

  void call_python(
      const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack, Asking own = {}) {
    AskingScope scope(own);
    // This kernel is always removed before the Python hook, so redispatching cannot recurse here.
    if (!call_unless_removed(python_, op, keys, stack)) op.redispatchBoxed(keys, stack);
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

  Table& table_;
  const Kernel python_;
  const std::optional<Kernel> below_;
  const Filter filter_;
  const size_t arity_;
};

// Suppresses PyTorch's warning about overriding a kernel, which users can do nothing about.
struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

[[maybe_unused]] const int fork_handlers = pthread_atfork(
    [] { tables_lock.lock(); }, [] { tables_lock.unlock(); }, [] { tables_lock.unlock(); });

}  // namespace

// Python holds the GIL through each of these.
#pragma GCC visibility push(default)
extern "C" {

const std::type_info* dsl_kernel_type() { return &typeid(Kernel); }
const char* dsl_name_of_type_info() { return typeid(std::type_info).name(); }

Counter* dsl_new_counter() { return new Counter(std::make_shared<std::atomic<int64_t>>(0)); }
int64_t dsl_read_counter(const Counter* counter) { return **counter; }
void dsl_free_counter(Counter* counter) { delete counter; }

// A table is never freed, since a thread may be in its hook at any time.
Table* dsl_new_table(size_t capacity) { return new Table(capacity); }
void* dsl_open_questions(Table* table) { return &table->open_questions; }
void dsl_set_mode(Table* table, int mode) { table->mode = static_cast<Table::Mode>(mode); }
void dsl_forget(Table* table, bool only_stopgaps) { table->forget(only_stopgaps); }
size_t dsl_size(const Table* table, bool in_rungs) { return table->size(in_rungs); }

struct QuestionForPython {  // as in `table.py`
  const Question* handle;
  const int64_t *numbers, *ends;
  bool is_first, wants_rung;
};

bool dsl_take_question(const Table* table, QuestionForPython* result) {
  if (asking.table != table) return false;
  const Question* question = std::exchange(asking, {}).question;
  const auto& [signature, epoch, is_first, wants_rung] = *question;
  *result = {question, signature.numbers.data(), signature.ends.data(), is_first, wants_rung};
  return true;
}

struct AnswerFromPython {  // as in `table.py`
  const Counter* counter;
  bool is_stopgap;
  const Step* steps;
  size_t step_count;
  TVMFFIObjectHandle kernel;  // null if there is no launch
  int cuda_device;            // -1 for the CPU
  size_t result_count;
  const Move* moves;
  size_t move_count;
};

void dsl_answer(Table* table, const Question* question, const AnswerFromPython* given) {
  Answer answer{given->counter ? *given->counter : nullptr, given->is_stopgap};
  if (given->kernel) {
    const int index = given->cuda_device;
    const c10::Device device(index < 0 ? c10::kCPU : c10::kCUDA, index);
    std::vector<Move> moves(given->moves, given->moves + given->move_count);
    answer.launch = Launch{given->kernel, device, given->result_count, std::move(moves)};
    if (!ffi().make_array) answer = {};
  }
  auto rung = std::make_unique<Rung>();
  rung->steps.assign(given->steps, given->steps + given->step_count);
  rung->answer = std::make_shared<const Answer>(std::move(answer));
  table->learn(*question, std::move(rung));
}

// The scalar type with this Python name, such as "float32", or -1.
int dsl_scalar_type(const char* name) try {
  for (int type = 0; type < static_cast<int>(c10::ScalarType::Undefined); ++type) {
    if (c10::getDtypeNames(static_cast<c10::ScalarType>(type)).first == name) return type;
  }
  return -1;
} catch (const std::exception&) {
  return -1;
}

// Returns null if the dispatcher refuses.
torch::Library* dsl_attach(
    Table* table,
    const Kernel* python,
    const Kernel* below,
    const char* key,
    uint64_t telling,
    uint64_t wanted,
    const char* file,
    unsigned settle_microseconds) try {
  const c10::OperatorName& name = python->opHandle().operator_name();
  auto library = std::make_unique<torch::Library>(
      torch::Library::IMPL, std::string(*name.getNamespace()), c10::parseDispatchKey(key), file, 0);
  auto hook = std::make_unique<Hook>(*table, *python, below, Filter{telling, wanted});
  Silence silence;
  c10::WarningUtils::WarningHandlerGuard quietly(&silence);
  // The dispatcher takes no lock to read a kernel. But while we hold the GIL, each thread that
  // calls this op blocks inside the Python hook. After this pause, none is reading as we write.
  usleep(settle_microseconds);
  library->impl(
      c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunctor(std::move(hook)));
  return library.release();
} catch (const std::exception&) {
  return nullptr;
}

void dsl_detach(torch::Library* library) { delete library; }

}  // extern "C"
#pragma GCC visibility pop

}  // namespace dsl_kernels
