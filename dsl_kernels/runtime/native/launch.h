// Serves a call in the dispatcher from a launch record.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/stack.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>

#include <functional>
#include <vector>

#include "moves.h"
#include "signature.h"

namespace dsl_kernels {

// What `Launching` needs of a call.
struct BoxedCall {
  template <typename Item>
  using Items = c10::SmallVector<Item, 32>;

  const c10::Device device;
  const c10::ArrayRef<c10::IValue> arguments;
  c10::SmallVector<at::Tensor, 4> buffers;

  // `const_data_ptr` does not force the copy of a copy-on-write tensor.
  const void* input(size_t place) const { return arguments[place].toTensor().const_data_ptr(); }
  const void* buffer(size_t place) const { return buffers[place].const_data_ptr(); }

  const void* stream() const {
    if (device.is_cpu()) return nullptr;
    return c10::impl::getDeviceGuardImpl(device.type())->getStream(device).native_handle();
  }

  // Like Inductor, this bypasses the dispatcher. That also skips the kernel that fills new tensors
  // in deterministic mode.
  void allocate(size_t rank, const int64_t* sizes, const int64_t* strides, int64_t scalar_type) {
    const bool is_cuda = device.is_cuda();
    buffers.emplace_back(at::detail::empty_strided_generic(
        {sizes, rank},
        {strides, rank},
        is_cuda ? at::detail::getCUDAHooks().getCUDADeviceAllocator() : c10::GetCPUAllocator(),
        c10::DispatchKeySet(is_cuda ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU),
        static_cast<c10::ScalarType>(scalar_type)));
  }

  void note_error(TVMFFIByteArray) const {}  // Python launches again, and gets the same error.
};

struct Launch {
  TVMFFIObjectHandle kernel = nullptr;  // not owned: Python never releases a kernel
  c10::Device device = c10::kCPU;
  size_t result_count = 0;  // The results are the first buffers.
  std::vector<Move> moves;

  // Replaces the call's arguments with its results. On failure it returns false and leaves the
  // arguments in place, so that Python can launch again and handle the error.
  bool run(torch::jit::Stack& stack, size_t arity) const try {
    const c10::DeviceGuard on_device(device);
    BoxedCall call{device, torch::jit::last(stack, arity)};
    if (!Launching(call).run(kernel, moves, std::identity())) return false;
    torch::jit::drop(stack, arity);
    for (size_t i = 0; i < result_count; ++i) stack.push_back(std::move(call.buffers[i]));
    return true;
  } catch (const c10::Error&) {  // such as running out of memory
    return false;
  }
};

}  // namespace dsl_kernels
