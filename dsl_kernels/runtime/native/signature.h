// A call, and the settings of PyTorch's that it runs under, as plain numbers.
#pragma once

#include <ATen/Context.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/SmallVector.h>

#include <bit>
#include <cstdint>
#include <cstring>

// Declared here, because including its header would double the build time.
namespace at::autocast {
TORCH_API at::ScalarType get_autocast_dtype(at::DeviceType device_type);
}

namespace dsl_kernels {

using Words = c10::SmallVector<int64_t, 48>;

inline uint64_t hash(const Words& words, uint64_t seed = 0) {
  // The multiplications are independent of each other, so the CPU can overlap them.
  for (uint64_t word : words) seed = std::rotl(seed, 23) + (word ^ word >> 32) * 0x9E3779B97F4A7C15;
  return seed;
}

// A cached answer is safe only if the signature covers everything that the answer depends on. It
// holds all that Python's `default_signature` does, and all that `Op.transparent` lets an op read.
class Signature {
 public:
  Words kind;     // everything but the numbers
  Words numbers;  // each integer argument, and each tensor's sizes and then its strides
  Words ends;     // where each argument's numbers end

  // Returns false if the call has an argument that a signature cannot represent.
  bool read(c10::ArrayRef<c10::IValue> arguments) try {
    read_settings();
    for (const c10::IValue& argument : arguments) {
      if (!read_argument(argument)) return false;
      ends.push_back(numbers.size());
    }
    return true;
  } catch (const c10::Error&) {  // Some tensors refuse to give their address.
    return false;
  }

 private:
  enum Tag { kNone, kTensor, kInt, kBool, kDouble, kDevice, kString, kList };

  template <typename... Bytes>
  void add_bytes(Bytes... bytes) {
    static_assert(sizeof...(bytes) <= 8);
    uint64_t word = 0;
    ((word = word << 8 | static_cast<uint8_t>(bytes)), ...);
    kind.push_back(word);
  }

  void read_settings() {
    // These two show inference mode, whether autocast is on, and any mode or transform.
    const auto keys = c10::impl::tls_local_dispatch_key_set();
    kind.push_back(keys.included_.raw_repr());
    kind.push_back(keys.excluded_.raw_repr());
    if (!keys.excluded_.has_all(c10::autocast_dispatch_keyset)) {
      using at::autocast::get_autocast_dtype;
      add_bytes(get_autocast_dtype(at::kCUDA), get_autocast_dtype(at::kCPU));
    }

    at::Context& context = at::globalContext();
    add_bytes(
        c10::GradMode::is_enabled(),
        context.deterministicAlgorithms(),
        !at::SavedTensorDefaultHooks::get_tls_state().stack.empty(),
        context.userEnabledCuDNNSDP(),
        context.userEnabledFlashSDP(),
        context.userEnabledMemEfficientSDP(),
        context.userEnabledMathSDP());
    uint64_t order = 0;
    for (auto backend : context.sDPPriorityOrder()) order = order << 4 | static_cast<int>(backend);
    kind.push_back(order);
  }

  bool read_argument(const c10::IValue& value) {
    if (value.isTensor()) return read_tensor(value.toTensor());
    if (value.isNone()) {
      add_bytes(kNone);
    } else if (value.isInt()) {
      add_bytes(kInt);
      numbers.push_back(value.toInt());
    } else if (value.isBool()) {
      add_bytes(value.toBool(), kBool);
    } else if (value.isDouble()) {
      const double number = value.toDouble();
      add_bytes(kDouble);
      std::memcpy(&kind.emplace_back(), &number, sizeof number);
    } else if (value.isDevice()) {
      add_bytes(value.toDevice().type(), value.toDevice().index(), kDevice);
    } else if (value.isString()) {
      const std::string& text = value.toStringRef();
      kind.push_back(text.size() << 8 | kString);
      kind.append(text.begin(), text.end());
    } else if (value.isList()) {
      kind.push_back(value.toListRef().size() << 8 | kList);
      for (const c10::IValue& item : value.toListRef()) {
        if (!read_argument(item)) return false;
      }
    } else {
      return false;
    }
    return true;
  }

  bool read_tensor(const at::Tensor& tensor) {
    if (!tensor.defined()) {
      add_bytes(kNone);
      return true;
    }
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    // A wrapped number reaches Python as its value, which a signature lacks. A tensor with a
    // forward-mode tangent must reach stock's derivative formulas.
    if (impl.is_wrapped_number() || !impl.has_storage() || impl.has_symbolic_sizes_strides() ||
        tensor.is_nested() || (impl.autograd_meta() && tensor._fw_grad(0).defined())) {
      return false;
    }
    const c10::Device device = impl.device();
    add_bytes(
        impl.dim(),
        tensor.scalar_type(),
        device.type(),
        device.index(),
        impl.autograd_meta() && impl.requires_grad(),
        reinterpret_cast<uintptr_t>(impl.data()) % 16,
        kTensor);
    kind.push_back(impl.key_set().raw_repr());
    for (int64_t size : impl.sizes()) numbers.push_back(size);
    for (int64_t stride : impl.strides()) numbers.push_back(stride);
    return true;
  }
};

}  // namespace dsl_kernels
