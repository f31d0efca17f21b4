// A call, and the settings of PyTorch's that it runs under, as plain numbers.
#pragma once

#include <ATen/Context.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>
#include <ranges>

// Declared here, because including its header would double the build time.
namespace at::autocast {
TORCH_API at::ScalarType get_autocast_dtype(at::DeviceType device_type);
}

namespace dsl_kernels {

using Words = c10::SmallVector<int64_t, 48>;
using Inputs = c10::SmallVector<const at::Tensor*, 12>;

// Stands in for `Words`, and keeps only their hash.
struct Hash {
  uint64_t value = 0;

  // The multiplications are independent of each other, so the CPU can overlap them.
  void push_back(uint64_t word) {
    value = std::rotl(value, 23) + (word ^ word >> 32) * 0x9E3779B97F4A7C15;
  }
};

inline uint64_t hash(const Hash& words) { return words.value; }

inline uint64_t hash(const Words& words) {
  Hash result;
  for (uint64_t word : words) result.push_back(word);
  return result.value;
}

// A cached answer is safe only if the signature covers everything that the answer depends on. It
// holds all that Python's `default_signature` does, and all that `Op.transparent` lets an op read.
template <typename List>
class SignatureIn {
 public:
  List kind;     // everything but the numbers
  List numbers;  // each number, a float as its bits, and each tensor's sizes and then its strides

  uint64_t key() const { return std::rotl(hash(kind), 1) + hash(numbers); }

 protected:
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

  // Each `read` returns false for an argument that a signature cannot represent. An argument gives
  // the same words whether it is boxed or not.
  bool read(const c10::IValue& value) {
    if (value.isTensor()) return !has_tangent(value.toTensor()) && read(value.toTensor());
    if (value.isNone()) return read_none();
    if (value.isInt()) return read(value.toInt());
    if (value.isBool()) return read(value.toBool());
    if (value.isDouble()) return read(value.toDouble());
    if (value.isDevice()) return read(value.toDevice());
    if (value.isString()) return read(value.toStringRef());
    return value.isList() && read(value.toListRef());
  }

  bool read(int64_t number) {
    numbers.push_back(number);
    return add_bytes(kInt);
  }

  bool read(double number) {
    numbers.push_back(std::bit_cast<int64_t>(number));
    return add_bytes(kDouble);
  }

  bool read(bool truth) { return add_bytes(truth, kBool); }
  bool read(c10::Device device) { return add_bytes(device.type(), device.index(), kDevice); }
  bool read(c10::ScalarType dtype) { return read(static_cast<int64_t>(dtype)); }

  bool read(const c10::SymInt& number) {
    return !number.is_heap_allocated() && read(number.as_int_unchecked());
  }

  bool read(const c10::Scalar& number) {
    if (number.isSymbolic()) return false;
    if (number.type() == c10::kLong) return read(number.toLong());
    return number.isFloatingPoint() && read(number.toDouble());
  }

  bool read(const std::string& text) {
    kind.push_back(text.size() << 8 | kString);
    for (char letter : text) kind.push_back(letter);
    return true;
  }

  template <typename Item>
  bool read(const std::optional<Item>& value) {
    return value ? read(*value) : read_none();
  }

  template <std::ranges::range Items>
  bool read(const Items& items) {
    kind.push_back(items.size() << 8 | kList);
    for (const auto& item : items) {
      if (!read(item)) return false;
    }
    return true;
  }

  bool read(const at::Tensor& tensor) {
    if (!tensor.defined()) return read_none();
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    // `has_storage()` and `data()` are function calls, which are slow when their code is cold.
    const c10::Storage& storage = impl.unsafe_storage();
    // A wrapped number reaches Python as its value, which a signature lacks.
    if (impl.is_wrapped_number() || !storage || impl.has_symbolic_sizes_strides() ||
        tensor.is_nested()) {
      return false;
    }
    const c10::Device device = impl.device();
    const auto start = reinterpret_cast<uintptr_t>(storage.data());
    add_bytes(
        impl.dim(),
        tensor.scalar_type(),
        device.type(),
        device.index(),
        impl.requires_grad(),
        (start + impl.storage_offset() * impl.dtype().itemsize()) % 16,
        kTensor);
    kind.push_back(impl.key_set().raw_repr());
    for (int64_t size : impl.sizes()) numbers.push_back(size);
    for (int64_t stride : impl.strides()) numbers.push_back(stride);
    return true;
  }

 private:
  enum Tag { kNone, kTensor, kInt, kBool, kDouble, kDevice, kString, kList };

  // A forward-mode tangent must reach stock's derivative formulas. An unboxed argument is not
  // checked for one, because its key can only send the call to stock.
  static bool has_tangent(const at::Tensor& tensor) {
    return tensor.unsafeGetTensorImpl()->autograd_meta() && tensor._fw_grad(0).defined();
  }

  bool read_none() { return add_bytes(kNone); }

  template <typename... Bytes>
  bool add_bytes(Bytes... bytes) {
    static_assert(sizeof...(bytes) <= 8);
    uint64_t word = 0;
    ((word = word << 8 | static_cast<uint8_t>(bytes)), ...);
    kind.push_back(word);
    return true;
  }
};

struct Signature : SignatureIn<Words> {
  Words ends;     // where each argument's numbers end
  Inputs inputs;  // the call's tensors, those in lists too

  bool read_call(c10::ArrayRef<c10::IValue> arguments) try {
    read_settings();
    for (const c10::IValue& argument : arguments) {
      if (!read(argument)) return false;
      ends.push_back(numbers.size());
      collect(argument);
    }
    return true;
  } catch (const c10::Error&) {  // Some tensors refuse to give their address.
    return false;
  }

  bool needs_gradients() const {
    const auto is_tracked = [](const at::Tensor* each) { return each->requires_grad(); };
    return c10::GradMode::is_enabled() && std::ranges::any_of(inputs, is_tracked);
  }

 private:
  void collect(const c10::IValue& value) {
    if (value.isTensor() && value.toTensor().defined()) inputs.push_back(&value.toTensor());
    if (!value.isList()) return;
    for (const c10::IValue& item : value.toListRef()) collect(item);
  }
};

// Gives the same `key` as a `Signature`, from unboxed arguments and without storing any words.
struct Fingerprint : SignatureIn<Hash> {
  bool read_call(const auto&... arguments) try {
    read_settings();
    return (read(arguments) && ...);
  } catch (const c10::Error&) {
    return false;
  }
};

}  // namespace dsl_kernels
