// Runs a launch record: allocates its buffers, and calls its kernel. `launches.py` writes it.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/stack.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <dlfcn.h>
#include <tvm/ffi/c_api.h>

#include <vector>

#include "signature.h"

namespace dsl_kernels {

// Linking to tvm-ffi would load it into jobs that never run a kernel. Any that does has it by now.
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

// One move of a machine that builds the kernel's arguments on a stack.
struct Move {
  enum Kind : int64_t {  // as in `launches.py`
    kInteger,   // Push `operand`. In a rung, it is the register that holds the number.
    kBool,      // Push `operand`.
    kFloat,     // Push the double that has `operand`'s bits.
    kInput,     // Push the address of that argument of the call.
    kBuffer,    // Push the address of that buffer.
    kStream,    // Push the current stream's handle.
    kTuple,     // Pop `operand` items, and push them as one.
    kAllocate,  // Pop sizes, as many strides, and their count, for a buffer of that scalar type.
    kNoBuffer,  // Take a buffer's place, for a result that is None.
  };

  Kind kind;
  int64_t operand;
};

struct Launch {
  TVMFFIObjectHandle kernel = nullptr;  // Python never lets go of a kernel.
  c10::Device device = c10::kCPU;
  size_t result_count = 0;  // The results are the first buffers.
  std::vector<Move> moves;
};

class Launching {
 public:
  // Replaces the call's arguments with its results. If anything fails it leaves them as they were,
  // for Python to launch again and to deal with the fault.
  static bool run(const Launch& launch, torch::jit::Stack& stack, size_t arity) try {
    Launching self(launch);
    for (const Move& move : launch.moves) {
      if (!self.make(move, torch::jit::last(stack, arity))) return false;
    }
    if (!self.call(launch.kernel, self.items_.size())) return false;
    torch::jit::drop(stack, arity);
    for (size_t i = 0; i < launch.result_count; ++i) stack.push_back(std::move(self.buffers_[i]));
    return true;
  } catch (const c10::Error&) {  // such as running out of memory
    return false;
  }

 private:
  explicit Launching(const Launch& launch) : device_(launch.device), on_device_(launch.device) {}

  ~Launching() { drop(items_.size()); }

  bool make(const Move& move, c10::ArrayRef<c10::IValue> arguments) {
    const int64_t operand = move.operand;
    switch (move.kind) {
      case Move::kInteger: return push(kTVMFFIInt, operand);
      case Move::kBool: return push(kTVMFFIBool, operand);
      case Move::kFloat: return push(kTVMFFIFloat, operand);
      // Asking as a reader leaves a copy-on-write tensor as it is.
      case Move::kInput: return push(arguments[operand].toTensor().const_data_ptr());
      case Move::kBuffer: return push(buffers_[operand].const_data_ptr());
      case Move::kStream: return push(stream());
      case Move::kTuple: return call(ffi().make_array, operand);
      case Move::kAllocate: return allocate(static_cast<c10::ScalarType>(operand));
      case Move::kNoBuffer: return buffers_.emplace_back(), true;
    }
    return false;
  }

  bool push(TVMFFITypeIndex type, int64_t bits) {
    TVMFFIAny& item = items_.emplace_back();
    item.type_index = type;
    item.v_int64 = bits;
    return true;
  }

  bool push(const void* address) { return push(kTVMFFIInt, reinterpret_cast<int64_t>(address)); }

  void drop(size_t count) {
    for (; count; --count) {
      const TVMFFIAny item = items_.pop_back_val();
      if (item.type_index >= kTVMFFIStaticObjectBegin) ffi().release(item.v_obj);
    }
  }

  // Replaces the last `count` items with the function's result.
  bool call(TVMFFIObjectHandle function, size_t count) {
    TVMFFIAny result{};
    if (ffi().call(function, items_.end() - count, count, &result) != 0) {
      TVMFFIObjectHandle error = nullptr;
      ffi().take_error(&error);
      ffi().release(error);
      return false;
    }
    drop(count);
    items_.push_back(result);
    return true;
  }

  // As Inductor does, this skips the dispatcher, and so deterministic mode's filling launch.
  bool allocate(c10::ScalarType type) {
    const size_t rank = items_.pop_back_val().v_int64;
    Words numbers;
    for (auto item = items_.end() - 2 * rank; item != items_.end(); ++item) {
      numbers.push_back(item->v_int64);
    }
    drop(2 * rank);
    const bool is_cuda = device_.is_cuda();
    buffers_.emplace_back(at::detail::empty_strided_generic(
        {numbers.data(), rank},
        {numbers.data() + rank, rank},
        is_cuda ? at::detail::getCUDAHooks().getCUDADeviceAllocator() : c10::GetCPUAllocator(),
        c10::DispatchKeySet(is_cuda ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU),
        type));
    return true;
  }

  const void* stream() const {
    if (device_.is_cpu()) return nullptr;
    return c10::impl::getDeviceGuardImpl(device_.type())->getStream(device_).native_handle();
  }

  const c10::Device device_;
  const c10::DeviceGuard on_device_;
  c10::SmallVector<at::Tensor, 4> buffers_;
  c10::SmallVector<TVMFFIAny, 32> items_;
};

}  // namespace dsl_kernels
