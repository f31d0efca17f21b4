// Executes a launch record's moves, for the native hook and for packages. `launches.py` encodes
// them.
#pragma once

#include <dlfcn.h>
#include <tvm/ffi/c_api.h>

#include <cstdint>
#include <span>

namespace dsl_kernels {

// The functions of tvm-ffi, looked up at run time. Linking to it would load it into jobs that never
// run a kernel. A job that runs one has already loaded it.
struct Ffi {
  void* const library = dlopen("libtvm_ffi.so", RTLD_LAZY | RTLD_NOLOAD);
  decltype(&TVMFFIFunctionCall) call = find("TVMFFIFunctionCall", call);
  decltype(&TVMFFIObjectDecRef) release = find("TVMFFIObjectDecRef", release);
  decltype(&TVMFFIErrorMoveFromRaised) take_error = find("TVMFFIErrorMoveFromRaised", take_error);
  decltype(&TVMFFIFunctionGetGlobal) look_up = find("TVMFFIFunctionGetGlobal", look_up);
  TVMFFIObjectHandle make_array = nullptr;  // stays null if anything is missing

  Ffi() {
    const TVMFFIByteArray name{"ffi.Array", 9};
    if (call && release && take_error && look_up) look_up(&name, &make_array);
  }

  template <typename Function>
  Function find(const char* name, const Function&) const {
    return library ? reinterpret_cast<Function>(dlsym(library, name)) : nullptr;
  }
};

inline const Ffi& ffi() {
  static const Ffi loaded;
  return loaded;
}

// One instruction of a stack machine that builds the kernel's arguments.
struct Move {
  enum Kind : int64_t {  // as in `launches.py`
    kInteger,   // Push `operand`. In a bracket, it is the register that holds the number.
    kBool,      // Push `operand`.
    kFloat,     // Push the double that has `operand`'s bits.
    kInput,     // Push the address of the call's tensor number `operand`.
    kBuffer,    // Push the address of buffer number `operand`.
    kStream,    // Push the current stream's handle.
    kTuple,     // Pop `operand` items, and push them as one.
    kAllocate,  // Pop the rank, strides and sizes, and allocate a buffer of type `operand`.
    kNoBuffer,  // Add an empty buffer slot, for a result that is None.
    kPassedFloat,  // In a bracket, a kFloat whose bits are in register `operand`.

    // A node's recipe also has these. Its numbers and tuples are the backward's arguments.
    kNone,       // Push None.
    kText,       // Pop `operand` characters, and push them as a string.
    kKept,       // Push tensor `operand`, which the node saves.
    kSpare,      // The same, or None while the graph is retained.
    kGradient,   // Push the gradient of output `operand`.
    kBackward,   // Call the `Backward` at address `operand`.
    kResult,     // Its result `operand` is the gradient of the kInput before this move.
    kOutput,     // Tensor `operand` is the node's next output.
    kStandsFor,  // That output's gradient is added to that of the node's input `operand`.
  };

  Kind kind;
  int64_t operand;
};

// Runs the moves and calls the kernel. `Call` supplies the tensors and the stream, and
// `Call::Items` is the container type for the stack.
template <typename Call>
class Launching {
 public:
  explicit Launching(Call& call) : call_(call) {}
  ~Launching() { drop(items_.size()); }

  // `read` gives the number that a kInteger's operand stands for.
  bool run(TVMFFIObjectHandle kernel, std::span<const Move> moves, auto read) {
    for (const auto [kind, operand] : moves) {
      if (!make(kind, kind == Move::kInteger ? read(operand) : operand)) return false;
    }
    return call(kernel, items_.size());
  }

 private:
  bool make(Move::Kind kind, int64_t operand) {
    switch (kind) {
      case Move::kInteger: return push(kTVMFFIInt, operand);
      case Move::kBool: return push(kTVMFFIBool, operand);
      case Move::kFloat: return push(kTVMFFIFloat, operand);
      case Move::kInput: return push(call_.input(operand));
      case Move::kBuffer: return push(call_.buffer(operand));
      case Move::kStream: return push(call_.stream());
      case Move::kTuple: return call(ffi().make_array, operand);
      case Move::kAllocate: return allocate(operand);
      case Move::kNoBuffer: return call_.buffers.emplace_back(), true;
      default: return false;
    }
  }

  bool push(TVMFFITypeIndex type, int64_t bits) {
    TVMFFIAny& item = items_.emplace_back();
    item.type_index = type;
    item.v_int64 = bits;
    return true;
  }

  bool push(const void* address) { return push(kTVMFFIInt, reinterpret_cast<int64_t>(address)); }

  void drop(size_t count) {
    for (; count; --count, items_.pop_back()) {
      if (items_.back().type_index >= kTVMFFIStaticObjectBegin) ffi().release(items_.back().v_obj);
    }
  }

  // Replaces the last `count` items with the function's result.
  bool call(TVMFFIObjectHandle function, size_t count) {
    TVMFFIAny result{};
    if (ffi().call(function, items_.data() + items_.size() - count, count, &result) != 0) {
      TVMFFIObjectHandle error = nullptr;
      ffi().take_error(&error);
      if (error) call_.note_error(TVMFFIErrorGetCellPtr(error)->message);
      ffi().release(error);
      return false;
    }
    drop(count);
    items_.push_back(result);
    return true;
  }

  bool allocate(int64_t scalar_type) {
    const size_t rank = items_.back().v_int64;
    drop(1);
    typename Call::template Items<int64_t> numbers;
    for (auto item = items_.end() - 2 * rank; item != items_.end(); ++item) {
      numbers.push_back(item->v_int64);
    }
    drop(2 * rank);
    return call_.allocate(rank, numbers.data(), numbers.data() + rank, scalar_type);
  }

  Call& call_;
  typename Call::template Items<TVMFFIAny> items_;
};

}  // namespace dsl_kernels
