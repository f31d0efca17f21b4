// A kernel that sits on top of a Python hook in the dispatcher, and handles the calls that Python
// has already decided. It knows no op, and decides nothing. `library.py` declares the C functions.

#include <ATen/core/dispatch/Dispatcher.h>
#include <pthread.h>
#include <torch/library.h>
#include <unistd.h>

#include <memory>
#include <optional>
#include <utility>

#include "unboxed.h"

namespace dsl_kernels {
namespace {

// Suppresses PyTorch's warning about overriding a kernel, which users can do nothing about.
struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

template <typename Row>
struct Rows {  // as in `table.py`
  const Row* first;
  size_t count;

  std::vector<Row> copy() const { return {first, first + count}; }
};

[[maybe_unused]] const int fork_handlers = pthread_atfork(
    [] { tables_lock.lock(); }, [] { tables_lock.unlock(); }, [] { tables_lock.unlock(); });

}  // namespace

// Python holds the GIL through each of these.
#pragma GCC visibility push(default)
extern "C" {

const std::type_info* dsl_kernel_type() { return &typeid(Kernel); }
const char* dsl_name_of_type_info() { return typeid(std::type_info).name(); }

Counter* dsl_new_counter() { return new Counter(0); }

// A table is never freed, since a thread may be in its hook at any time.
Table* dsl_new_table(size_t capacity) { return new Table(capacity); }
void* dsl_open_questions(Table* table) { return &table->open_questions; }
void dsl_set_mode(Table* table, int mode) { table->mode = static_cast<Table::Mode>(mode); }
void dsl_bypass_this_thread(bool on) { bypassed_threads += on - std::exchange(is_bypassed, on); }
void dsl_forget(Table* table, bool only_stopgaps) { table->forget(only_stopgaps); }
size_t dsl_size(const Table* table, bool in_brackets) { return table->size(in_brackets); }
size_t dsl_lookups(const Table* table) { return table->lookups(); }

struct QuestionForPython {  // as in `table.py`
  const Question* handle;
  const int64_t *numbers, *ends;
  bool is_first, wants_bracket;
};

bool dsl_take_question(const Table* table, QuestionForPython* result) {
  if (asking.table != table) return false;
  const Question* question = std::exchange(asking, {}).question;
  const auto& [signature, epoch, is_first, wants_bracket] = *question;
  *result = {question, signature.numbers.data(), signature.ends.data(), is_first, wants_bracket};
  return true;
}

struct AnswerFromPython {  // as in `table.py`
  Counter* counter;
  bool is_stopgap, asks_again;
  Rows<Step> steps;
  TVMFFIObjectHandle kernel;  // null if there is no launch
  int cuda_device;            // -1 for the CPU
  size_t result_count;
  bool gives_list;
  Rows<Move> moves;
  Rows<Origin> origins;
  Rows<Move> recipe;
};

void dsl_answer(Table* table, const Question* question, const AnswerFromPython* given) {
  Answer answer{given->counter, given->is_stopgap, given->asks_again};
  if (given->kernel) {
    const int index = given->cuda_device;
    const c10::Device device(index < 0 ? c10::kCPU : c10::kCUDA, index);
    answer.launch = Launch{
        given->kernel, device, given->result_count, given->gives_list,
        given->moves.copy(), given->origins.copy(), given->recipe.copy()};
    if (!ffi().make_array) answer = {};
  }
  auto bracket = std::make_unique<Bracket>();
  bracket->steps = given->steps.copy();
  bracket->answer = std::make_shared<const Answer>(std::move(answer));
  table->learn(*question, std::move(bracket));
}

// Returns null if either overload is missing.
const Backward* dsl_new_backward(const char* name, uint64_t unusual_keys) try {
  auto& dispatcher = c10::Dispatcher::singleton();
  return new Backward{
      dispatcher.findSchemaOrThrow(name, ""), dispatcher.findSchemaOrThrow(name, "stock"),
      unusual_keys};
} catch (const std::exception&) {
  return nullptr;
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
    Role role,
    uint64_t telling,
    uint64_t wanted,
    const char* file,
    unsigned settle_microseconds) try {
  const c10::OperatorName& name = python->opHandle().operator_name();
  auto library = std::make_unique<torch::Library>(
      torch::Library::IMPL, std::string(*name.getNamespace()), c10::parseDispatchKey(key), file, 0);
  auto hook = make_hook(
      {*table, role, {telling, wanted}, below ? std::optional(*below) : std::nullopt, *python});
  Silence silence;
  c10::WarningUtils::WarningHandlerGuard quietly(&silence);
  // The dispatcher takes no lock to read a kernel. But while we hold the GIL, each thread that
  // calls this op blocks inside the Python hook. After this pause, none is reading as we write.
  usleep(settle_microseconds);
  library->impl(c10::toString(name).c_str(), std::move(hook));
  return library.release();
} catch (const std::exception&) {
  return nullptr;
}

void dsl_detach(torch::Library* library) { delete library; }

}  // extern "C"
#pragma GCC visibility pop

}  // namespace dsl_kernels
