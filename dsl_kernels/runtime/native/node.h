// Repeats the autograd node of `records/node.py`, from a recipe that `launches.py` encodes.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <string>
#include <vector>

#include "moves.h"
#include "signature.h"

namespace dsl_kernels {

using Buffers = c10::SmallVector<at::Tensor, 8>;

// The two overloads of a backward op's direct function. It is never freed.
struct Backward {
  c10::OperatorHandle routed, stock;
  uint64_t unusual_keys;

  // Leaves the gradients on the stack. A mode or a transform is shown only stock's ops.
  void run(c10::Stack& stack) const {
    uint64_t keys = c10::impl::tls_local_dispatch_key_set().included_.raw_repr();
    for (const c10::IValue& each : stack) {
      if (each.isTensor()) keys |= each.toTensor().key_set().raw_repr();
    }
    if (!(keys & unusual_keys)) {
      c10::Stack results = stack;
      routed.callBoxed(results);
      for (const c10::IValue& each : results) {
        if (each.isTensor() && each.toTensor().defined()) return stack.swap(results);
      }
    }
    stock.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, stack);
  }
};

struct Launched {
  const std::vector<Move>& recipe;
  const Inputs& inputs;
  Buffers& buffers;

  // A recipe counts the inputs from 0 up, and the buffers from -1 down.
  const at::Tensor& tensor(int64_t place) const {
    return place < 0 ? buffers[~place] : *inputs[place];
  }
};

struct KernelNode : torch::autograd::Function<KernelNode> {
  using Context = torch::autograd::AutogradContext;
  using Tensors = torch::autograd::variable_list;

  static Tensors forward(Context* context, const Launched* launched, at::TensorList) {
    Tensors kept, outputs;
    c10::List<int64_t> words;  // Compiled autograd can carry only plain values.
    words.reserve(2 * launched->recipe.size());
    for (const auto [kind, operand] : launched->recipe) {
      words.push_back(kind);
      words.push_back(operand);
      if (kind == Move::kOutput) outputs.push_back(launched->tensor(operand));
      if (kind != Move::kKept && kind != Move::kSpare) continue;
      const at::Tensor& tensor = launched->tensor(operand);
      kept.push_back(tensor.is_inference() ? tensor.clone() : tensor);
    }
    context->save_for_backward(std::move(kept));
    context->set_materialize_grads(false);
    context->saved_data["recipe"] = std::move(words);
    return outputs;
  }

  static Tensors backward(Context* context, Tensors grads) {
    const c10::List<int64_t> words = context->saved_data["recipe"].toIntList();
    const Tensors saved = context->get_saved_variables();
    auto kept = saved.begin();
    c10::Stack stack;
    Tensors found(1);  // The first is for `launched`.
    bool has_gradient = false;
    size_t outputs = 0;
    for (size_t i = 0; i < words.size(); i += 2) {
      const int64_t operand = words[i + 1];
      switch (words[i]) {
        case Move::kInteger: stack.emplace_back(operand); break;
        case Move::kBool: stack.emplace_back(operand != 0); break;
        case Move::kFloat: stack.emplace_back(std::bit_cast<double>(operand)); break;
        case Move::kNone: stack.emplace_back(); break;
        case Move::kTuple: stack.emplace_back(pop<std::vector<int64_t>>(stack, operand)); break;
        case Move::kText: stack.emplace_back(pop<std::string>(stack, operand)); break;
        case Move::kKept: stack.emplace_back(*kept++); break;
        case Move::kSpare: stack.push_back(spare(*kept++)); break;
        case Move::kGradient:
          has_gradient |= grads[operand].defined();
          stack.push_back(grads[operand].defined() ? grads[operand] : c10::IValue());
          break;
        case Move::kBackward:
          if (has_gradient) reinterpret_cast<const Backward*>(operand)->run(stack);
          break;
        case Move::kResult:
          found.push_back(
              has_gradient && stack[operand].isTensor() ? stack[operand].toTensor() : at::Tensor());
          break;
        case Move::kOutput: ++outputs; break;
        case Move::kStandsFor:
          if (const at::Tensor& more = grads[outputs - 1]; more.defined()) {
            at::Tensor& total = found[1 + operand];
            total = total.defined() ? total.sum_to_size(more.sizes()).add(more) : more;
          }
      }
    }
    return found;
  }

  template <typename Items>
  static Items pop(c10::Stack& stack, size_t count) {
    Items items;
    for (const c10::IValue& each : torch::jit::last(stack, count)) items.push_back(each.toInt());
    torch::jit::drop(stack, count);
    return items;
  }

  static c10::IValue spare(const at::Tensor& tensor) {
    const bool is_needed =
        torch::autograd::get_current_graph_task_keep_graph() || c10::GradMode::is_enabled();
    return is_needed ? c10::IValue() : tensor.variable_data();
  }
};

// Replaces the buffers that are the node's outputs with tensors that autograd tracks.
inline void attach_node(const std::vector<Move>& recipe, const Inputs& inputs, Buffers& buffers) {
  const Launched launched{recipe, inputs, buffers};
  Buffers edges;
  for (const auto [kind, operand] : recipe) {
    if (kind == Move::kInput) edges.push_back(*inputs[operand]);
  }
  auto outputs = KernelNode::apply(&launched, at::TensorList(edges));
  auto output = outputs.begin();
  for (const auto [kind, operand] : recipe) {
    if (kind == Move::kOutput) buffers[~operand] = std::move(*output++);
  }
}

}  // namespace dsl_kernels
