// Serves a packaged call: by the launch record of its sizes' bracket, or else by stock.
// `source.py` writes the tables.
#pragma once

#include <cstdarg>

#include "../native/moves.h"
#include "../native/steps.h"
#include "libraries.h"
#include "tensors.h"

namespace dsl_kernels {

// One argument of the stock op. A kTensor or a kInteger takes the call's next tensor or integer.
struct Argument {
  enum Kind { kTensor, kInteger, kConstant } kind;
  int64_t bits;
  bool is_boxed;  // passed by pointer, as an optional argument is unless it is None
};

struct Input {
  size_t rank;
  Code dtype;
};

struct Bracket {
  int32_t shared_steps;  // steps shared with the parent bracket, which has filled their registers
  int32_t steps_begin, steps_end, moves_begin, moves_end;
  Kernel* kernel;  // null for stock
};

struct Call {
  const char *name, *overload;
  std::vector<Argument> arguments;
  std::vector<Input> inputs;
  Code device_type;
  std::vector<Form> results;
  std::vector<Code> buffer_types;
  const Bracket* brackets;
  const int64_t* steps;  // per step: a `Step`, then the bracket to try if it fails (0 for none)
  const int64_t* moves;  // each a `Move`
};

const Call* find_call(int64_t number);

class Serving {
 public:
  Serving(const Call& call, const AtenTensorHandle* tensors, std::span<const int64_t> integers)
      : call_(call), tensors_(tensors), integers_(integers) {}

  std::vector<Owned> results() && {
    load_libraries();  // even for stock, so that a host which lacks them fails at its first run
    read_numbers();
    const Bracket* const bracket = descend();
    bracket && bracket->kernel ? launch(*bracket) : call_stock();
    buffers.resize(call_.results.size());
    for (size_t i = 0; i < buffers.size(); ++i) {
      buffers[i] = in_form(std::move(buffers[i]), call_.results[i]);
    }
    return std::move(buffers);
  }

  // What `Launching` needs of a call.
  template <typename Item>
  using Items = std::vector<Item>;
  std::vector<Owned> buffers;

  const void* input(size_t place) const { return get(aoti_torch_get_data_ptr, tensors_[place]); }
  const void* buffer(size_t i) const { return get(aoti_torch_get_data_ptr, buffers[i].get()); }
  void note_error(TVMFFIByteArray message) { error_.assign(message.data, message.size); }

  const void* stream() const {
    if (call_.device_type() == aoti_torch_device_type_cpu()) return nullptr;
    return get(aoti_torch_get_current_cuda_stream, get(aoti_torch_get_device_index, tensors_[0]));
  }

  bool allocate(size_t rank, const int64_t* sizes, const int64_t* strides, int64_t type) {
    buffers.push_back(empty(tensors_[0], {sizes, rank}, strides, call_.buffer_types[type]()));
    return true;
  }

 private:
  // Fills the registers in the order that `sizes.py` defines. It also checks the inputs, because
  // AOTInductor does not check what a caller passes.
  void read_numbers() {
    for (size_t place = 0; place < call_.inputs.size(); ++place) {
      const AtenTensorHandle tensor = tensors_[place];
      const auto sizes = sizes_of(tensor);
      if (sizes.size() != call_.inputs[place].rank ||
          get(aoti_torch_get_dtype, tensor) != call_.inputs[place].dtype() ||
          get(aoti_torch_get_device_type, tensor) != call_.device_type()) {
        fail(std::string("an input of ") + call_.name +
             " has another rank, dtype or device than it had when the program was exported.");
      }
      const int64_t* const strides = get(aoti_torch_get_strides, tensor);
      registers_.insert(registers_.end(), sizes.begin(), sizes.end());
      for (size_t dim = 0; dim < sizes.size(); ++dim) {
        registers_.push_back(sizes[dim] == 1 ? 1 : strides[dim]);
      }
      registers_.push_back(reinterpret_cast<uintptr_t>(input(place)) % 16);
    }
    registers_.insert(registers_.end(), integers_.begin(), integers_.end());
  }

  const Bracket* descend() {
    const size_t number_count = registers_.size();
    const Bracket* bracket = call_.brackets;
    for (int32_t place = bracket->steps_begin; place != bracket->steps_end;) {
      const int64_t* const words = call_.steps + 4 * place++;
      int64_t result = 0;
      if (Step{Step::Operation(words[0]), words[1], words[2]}.run(registers_.data(), result)) {
        registers_.push_back(result);
        continue;
      }
      if (!words[3]) return nullptr;
      bracket = call_.brackets + words[3];
      registers_.resize(number_count + bracket->shared_steps);
      place = bracket->steps_begin;
    }
    return bracket;
  }

  void launch(const Bracket& bracket) {
    std::vector<Move> moves(bracket.moves_end - bracket.moves_begin);
    std::memcpy(moves.data(), call_.moves + 2 * bracket.moves_begin, moves.size() * sizeof(Move));
    const auto read = [&](int64_t place) { return registers_[place]; };
    if (!Launching(*this).run(bracket.kernel->function(), moves, read)) {
      fail_for_want(std::string("cannot launch ") + bracket.kernel->name + ": " + error_);
    }
  }

  // The dispatcher takes ownership of the handles and boxed values that it is given.
  void call_stock() {
    std::vector<StableIValue> stack;
    const AtenTensorHandle* tensor = tensors_;
    auto integer = integers_.begin();
    for (const auto [kind, bits, is_boxed] : call_.arguments) {
      StableIValue value = kind == Argument::kInteger ? *integer++ : bits;
      if (kind == Argument::kTensor) {
        value = reinterpret_cast<StableIValue>(get(aoti_torch_new_tensor_handle, *tensor++));
      }
      stack.push_back(is_boxed ? reinterpret_cast<StableIValue>(new StableIValue(value)) : value);
    }
    stack.resize(std::max(stack.size(), call_.results.size()));
    if (aoti_torch_call_dispatcher(call_.name, call_.overload, stack.data())) {
      fail(std::string("PyTorch's own ") + call_.name + " refused this call.");
    }
    for (size_t i = 0; i < call_.results.size(); ++i) {
      buffers.emplace_back(reinterpret_cast<AtenTensorHandle>(stack[i]));
    }
  }

  const Call& call_;
  const AtenTensorHandle* const tensors_;
  const std::span<const int64_t> integers_;
  Numbers registers_;
  std::string error_;
};

}  // namespace dsl_kernels

// AOTInductor passes an output pointer per result as the trailing arguments. It catches any
// exception, and reports its message.
extern "C" AOTITorchError aoti_torch_cpu_dsl_kernels_serve(
    int64_t call, const AtenTensorHandle* tensors, int64_t, const int64_t* integers,
    int64_t integer_count, ...) {
  using namespace dsl_kernels;
  auto results = Serving(*find_call(call), tensors, {integers, size_t(integer_count)}).results();
  va_list places;
  va_start(places, integer_count);
  for (Owned& result : results) *va_arg(places, AtenTensorHandle*) = result.release();
  va_end(places);
  return AOTI_TORCH_SUCCESS;
}

extern "C" __attribute__((alias("aoti_torch_cpu_dsl_kernels_serve")))
decltype(aoti_torch_cpu_dsl_kernels_serve) aoti_torch_cuda_dsl_kernels_serve;
