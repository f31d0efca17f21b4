// Serves a call in the dispatcher from a launch record.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/stack.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>

#include <functional>
#include <optional>
#include <vector>

#include "moves.h"
#include "node.h"
#include "signature.h"
#include "writing.h"

namespace dsl_kernels {

// Where a buffer's memory and its values come from.
struct Origin {
  enum Kind : int64_t {  // as in `launches.py`
    kNew,
    kCopyOfInput,   // It is filled before the launch.
    kCopyOfBuffer,  // It is filled after the launch.
    kInput,         // The kernel writes to the caller's tensor.
  };

  Kind kind;
  int64_t place;
  int64_t may_be;  // For kInput, a bit for each input that may be the very same view.
};

// What `Launching` needs of a call.
struct BoxedCall {
  template <typename Item>
  using Items = c10::SmallVector<Item, 32>;

  const c10::Device device;
  const Inputs& inputs;
  const std::vector<Origin>& origins;
  Buffers buffers;

  // `const_data_ptr` does not force the copy of a copy-on-write tensor.
  const void* input(size_t place) const { return inputs[place]->const_data_ptr(); }
  const void* buffer(size_t place) const { return buffers[place].const_data_ptr(); }

  const void* stream() const {
    if (device.is_cpu()) return nullptr;
    return c10::impl::getDeviceGuardImpl(device.type())->getStream(device).native_handle();
  }

  // Like Inductor, this bypasses the dispatcher. That also skips the kernel that fills new tensors
  // in deterministic mode.
  bool allocate(size_t rank, const int64_t* sizes, const int64_t* strides, int64_t scalar_type) {
    const Origin& origin = origins[buffers.size()];
    if (origin.kind == Origin::kInput) {
      buffers.push_back(*inputs[origin.place]);
      return make_ready(inputs, origin.place, origin.may_be, {sizes, rank}, {strides, rank});
    }
    const bool is_cuda = device.is_cuda();
    buffers.emplace_back(at::detail::empty_strided_generic(
        {sizes, rank},
        {strides, rank},
        is_cuda ? at::detail::getCUDAHooks().getCUDADeviceAllocator() : c10::GetCPUAllocator(),
        c10::DispatchKeySet(is_cuda ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU),
        static_cast<c10::ScalarType>(scalar_type)));
    if (origin.kind == Origin::kCopyOfInput) copy(buffers.back(), *inputs[origin.place]);
    return true;
  }

  void copy_buffers() const {
    for (size_t i = 0; i < origins.size(); ++i) {
      if (origins[i].kind == Origin::kCopyOfBuffer) copy(buffers[i], buffers[origins[i].place]);
    }
  }

  static void copy(const at::Tensor& target, const at::Tensor& source) {
    const at::AutoDispatchBelowADInplaceOrView unrecorded;
    target.copy_(source);
  }

  void note_error(TVMFFIByteArray) const {}  // Python launches again, and gets the same error.
};

struct Launch {
  TVMFFIObjectHandle kernel = nullptr;  // not owned: Python never releases a kernel
  c10::Device device = c10::kCPU;
  size_t result_count = 0;  // The results are the first buffers.
  bool gives_list = false;  // whether the overload returns one list, of those that are defined
  std::vector<Move> moves;
  std::vector<Origin> origins;
  std::vector<Move> recipe;  // empty unless the call needs gradients

  // Replaces the call's arguments with its results. On failure it returns false and leaves the
  // arguments in place, so that Python can launch again and handle the error.
  bool run(torch::jit::Stack& stack, size_t arity, const Inputs& inputs) const {
    BoxedCall call{device, inputs, origins};
    try {
      const c10::DeviceGuard on_device(device);
      if (!Launching(call).run(kernel, moves, std::identity())) return false;
      call.copy_buffers();
    } catch (const c10::Error&) {  // such as running out of memory
      return false;
    }
    if (!recipe.empty() && !c10::InferenceMode::is_enabled()) {
      attach_node(recipe, inputs, call.buffers);
    }
    torch::jit::drop(stack, arity);
    call.buffers.resize(result_count);
    if (gives_list) {
      c10::List<at::Tensor> list;
      for (at::Tensor& each : call.buffers) {
        if (each.defined()) list.push_back(std::move(each));
      }
      stack.emplace_back(std::move(list));
    } else {
      for (at::Tensor& each : call.buffers) stack.emplace_back(std::move(each));
    }
    return true;
  }

  // Turns the launch of a bracket into that of one call.
  void fill_in(const std::vector<int64_t>& registers) {
    for (std::vector<Move>* each : {&moves, &recipe}) {
      for (Move& move : *each) {
        if (move.kind == Move::kInteger) move.operand = registers[move.operand];
        if (move.kind == Move::kPassedFloat) move = {Move::kFloat, registers[move.operand]};
      }
    }
  }
};

}  // namespace dsl_kernels
