// Runs an operator that was called on the card's tensors by the CPU's kernel, on the same memory.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <initializer_list>
#include <string_view>

#include "card_rules.h"
#include "generator.h"
#include "host_view.h"
#include "poison.h"
#include "sparse.h"
#include "submission.h"

namespace emulator {

// A bit for float16 and one for bfloat16, set when a copy converts another dtype to it.
inline std::atomic<int> roundings = 0;

inline bool starts_with_any(std::string_view name, std::initializer_list<std::string_view> starts) {
  return std::any_of(starts.begin(), starts.end(), [name](auto start) { return name.starts_with(start); });
}

// What sets one operator apart, worked out once.
struct Traits {
  bool is_copy;
  bool takes_host_scalars;
  bool reads_first_argument;
  bool only_views;
  bool is_work;  // Whether a GPU would run anything for it.
  bool has_kernel;
  size_t narrowed;  // If it always computes 16-bit floats in float32: how many results are rounded back.
  rules::Rule rule;
  c10::DispatchKey key;  // Of the CPU's kernel.

  Traits(const c10::OperatorHandle& op, c10::DispatchKey host_key) : key(host_key) {
    const std::string& name = op.operator_name().name;
    is_copy = name == "aten::copy_";
    takes_host_scalars =
        !starts_with_any(name, {"aten::cat", "aten::index_select", "aten::equal", "aten::gather"});
    reads_first_argument = !is_copy && !op.hasTag(at::Tag::nondeterministic_seeded) &&
                           !starts_with_any(name, {"aten::fill_", "aten::zero_", "aten::_foreach_zero_"});
    only_views = op.hasTag(at::Tag::inplace_view) || starts_with_any(name, {"aten::view", "aten::is_set_to"});
    const auto& results = op.schema().returns();
    const bool gives_alias = !results.empty() && results[0].alias_info() && !op.schema().is_mutable();
    is_work = !only_views && !gives_alias && !starts_with_any(name, {"aten::empty", "aten::is_pinned"});
    has_kernel = op.hasComputedKernelForDispatchKey(key);
    rule = rules::of(name);
    // In 16 bits the CPU's products are many times slower, and its layer norm sums less precisely than a
    // card's.
    static const std::map<std::string, size_t> widened = {{"aten::mm", 1},
                                                          {"aten::addmm", 1},
                                                          {"aten::bmm", 1},
                                                          {"aten::baddbmm", 1},
                                                          {"aten::native_layer_norm", 1},
                                                          {"aten::native_layer_norm_backward", 3}};
    narrowed = widened.contains(name) ? widened.at(name) : 0;
  }
};

class Call {
 public:
  Call(const c10::OperatorHandle& op, const Traits& traits) : op_(op), traits_(traits) {}

  void run(torch::jit::Stack& stack) {
    const auto& parameters = op_.schema().arguments();
    const size_t first = stack.size() - parameters.size();
    if (!traits_.has_kernel) refuse();
    if (traits_.is_copy) note_copy(stack[first].toTensor(), stack[first + 1].toTensor());
    if (traits_.rule) traits_.rule({stack.data() + first, parameters.size()});
    std::optional<Submission> submission;
    if (traits_.is_work && !Timeline::is_paused)
      submission.emplace(op_, traits_.key, c10::ArrayRef(stack).slice(first));
    for (size_t index = 0; index < parameters.size(); ++index) {
      to_host(stack[first + index], parameters[index], index);
    }
    {
      // The CPU's kernel calls further operators, to which the CPU's autocast must not apply.
      c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
      run_kernel(stack, first);
    }
    if (op_.schema().is_mutable()) {
      view_.write_back();
      for (const auto& [card, host] : sparse_) sparse::assign(card, host);
    }
    for (size_t index = first; index < stack.size(); ++index) to_card(stack[index]);
    if (submission) submission->finish(c10::ArrayRef(stack).slice(first));
    if (!reads_poison_) return;
    for (const auto& tensor : written_) note_result(tensor);
    if (is_poison_seen_) report(READ_UNINITIALISED, name());
  }

 private:
  const c10::OperatorHandle& op_;
  const Traits& traits_;
  HostView view_;
  c10::SmallVector<at::Tensor, 2> written_;
  std::vector<std::pair<at::Tensor, at::Tensor>> sparse_;  // Those that are written to, and their copies.
  at::ScalarType half_ = at::ScalarType::Undefined;        // The 16-bit dtype among the arguments.
  bool reads_poison_ = false;
  bool is_poison_seen_ = false;

  const char* name() const { return op_.operator_name().name.c_str(); }

  void refuse() const {
    report(CANNOT_EXECUTE, name());
    TORCH_CHECK_NOT_IMPLEMENTED(false, "the CPU device cannot execute ", name(), "; run on a GPU");
  }

  // Where the CPU has no kernel for a 16-bit dtype, it computes in float32, as the card's kernel does.
  void run_kernel(torch::jit::Stack& stack, size_t first) {
    const c10::DispatchKeySet key(traits_.key);
    if (half_ == at::ScalarType::Undefined || op_.schema().is_mutable())
      return op_.redispatchBoxed(key, &stack);
    const c10::SmallVector<c10::IValue, 8> arguments(stack.begin() + first, stack.end());
    // Arguments of several dtypes are left for the CPU's kernel to take or refuse.
    const bool is_mixed =
        traits_.narrowed == 1 && std::any_of(arguments.begin(), arguments.end(), [&](const auto& each) {
          return each.isTensor() && each.toTensor().defined() && each.toTensor().scalar_type() != half_;
        });
    try {
      if (!traits_.narrowed || is_mixed) return op_.redispatchBoxed(key, &stack);
    } catch (const c10::NotImplementedError&) {
    }
    stack.resize(first);
    auto converted = [](const c10::IValue& value, at::ScalarType from, at::ScalarType to) -> c10::IValue {
      const bool applies =
          value.isTensor() && value.toTensor().defined() && value.toTensor().scalar_type() == from;
      return applies ? value.toTensor().to(to) : value;
    };
    for (const auto& each : arguments) stack.push_back(converted(each, half_, c10::kFloat));
    op_.redispatchBoxed(key, &stack);
    for (size_t index = first; index < (traits_.narrowed ? first + traits_.narrowed : stack.size()); ++index)
      stack[index] = converted(stack[index], c10::kFloat, half_);
  }

  static void note_copy(const at::Tensor& to, const at::Tensor& from) {
    if (to.scalar_type() == from.scalar_type()) return;
    roundings |= (to.scalar_type() == c10::kHalf) | (to.scalar_type() == c10::kBFloat16) << 1;
  }

  void to_host(c10::IValue& value, const c10::Argument& parameter, size_t index) {
    if (value.isTensor()) {
      value = on_host(value.toTensor(), parameter, index);
    } else if (value.isTensorList() || value.isOptionalTensorList()) {
      auto list = value.toList().copy();
      for (size_t at = 0; at < list.size(); ++at) {
        c10::IValue item = list.get(at);
        if (item.isTensor()) list.set(at, on_host(item.toTensor(), parameter, index));
      }
      value = std::move(list);
    } else if (value.isDevice() && value.toDevice().is_cuda()) {
      check_ordinal(value.toDevice());
      value = c10::Device(c10::DeviceType::CPU);
    } else if (value.isStorage()) {
      TORCH_CHECK(value.toStorage().device().is_cuda(),
                  "Attempted to set the storage of a tensor on device \"cuda:0\" to a storage on different "
                  "device \"cpu\"");
      value = view_.on_host(value.toStorage());
    } else if (value.isGenerator() || (value.isNone() && parameter.name() == "generator")) {
      at::Generator generator = value.isNone() ? Philox::by_default() : value.toGenerator();
      TORCH_CHECK(generator.device().is_cuda(),
                  "Expected a 'cuda' device type for generator but found 'cpu'");
      value = generator.get<Philox>()->next_on_host();
    }
  }

  at::Tensor on_host(const at::Tensor& tensor, const c10::Argument& parameter, size_t index) {
    if (!tensor.defined()) return tensor;
    const bool is_written = parameter.alias_info() && parameter.alias_info()->isWrite();
    if (is_written) written_.push_back(tensor);
    if (!tensor.is_cuda()) {
      const bool is_scalar = tensor.dim() == 0 && !is_written && traits_.takes_host_scalars;
      const bool is_index =
          parameter.name() == "indices" && parameter.type()->kind() == c10::TypeKind::ListType;
      TORCH_CHECK(
          is_scalar || is_index || traits_.is_copy,
          "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!");
      return tensor;
    }
    if (tensor.layout() != c10::kStrided) {
      at::Tensor copy = sparse::copied_to(c10::DeviceType::CPU, tensor);
      if (is_written) sparse_.emplace_back(tensor, copy);
      return copy;
    }
    if (tensor.scalar_type() == c10::kHalf || tensor.scalar_type() == c10::kBFloat16)
      half_ = tensor.scalar_type();
    const bool is_read =
        !parameter.is_out() && !traits_.only_views && (index || traits_.reads_first_argument);
    reads_poison_ = reads_poison_ || (is_read && poison::is_in(tensor));
    return view_.on_host(tensor);
  }

  void to_card(c10::IValue& value) {
    if (value.isTensor()) {
      if (value.toTensor().defined() && !(traits_.is_copy && written_[0].is_cpu()))
        value = on_card(value.toTensor());
    } else if (value.isTensorList()) {
      auto list = value.toTensorList();
      for (size_t at = 0; at < list.size(); ++at) list.set(at, on_card(list.extract(at)));
    } else {
      is_poison_seen_ = true;  // A number or a truth value, which is on the host.
    }
  }

  at::Tensor on_card(const at::Tensor& result) {
    if (!result.defined()) return result;
    if (result.is_quantized() || result.is_nested()) refuse();
    if (result.layout() != c10::kStrided) {
      for (const auto& [card, host] : sparse_) {
        if (host.is_same(result)) return card;
      }
      return sparse::copied_to(CARD, result);
    }
    at::Tensor moved = view_.on_card(result);
    if (reads_poison_) note_result(moved);
    return moved;
  }

  void note_result(const at::Tensor& result) {
    is_poison_seen_ |= result.is_cpu() || (result.scalar_type() == c10::kBool && result.numel());
    poison::spread_to(result);
  }
};

// For the operators that torch has when the device is installed.
struct KnownOperator final : c10::OperatorKernel {
  const Traits traits;
  KnownOperator(const c10::OperatorHandle& op, c10::DispatchKey key) : traits(op, key) {}
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    Call(op, traits).run(*stack);
  }
};

struct StructuralOperator final : c10::OperatorKernel {
  const c10::DispatchKeySet key;
  explicit StructuralOperator(c10::DispatchKey host_key) : key(host_key) {}
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    op.redispatchBoxed(key, stack);
  }
};

// For those of other libraries, which may have been built without their CUDA kernels.
inline void any_operator(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Traits traits(op, c10::DispatchKey::CPU);
  Call(op, traits).run(*stack);
}

// Runs it again, and puts each new result where the captured one is.
inline void replay(const Graph::Node& node) {
  static const auto copy = c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", "");
  static const Traits copying(copy, c10::DispatchKey::CPU);
  torch::jit::Stack stack = node.arguments;
  Call(node.op, Traits(node.op, node.host_key)).run(stack);
  for (size_t index = 0; index < stack.size(); ++index) {
    std::vector<at::Tensor> made;
    for_tensors(stack[index], [&](const at::Tensor& tensor) { made.push_back(tensor); });
    auto next = made.begin();
    for_tensors(node.results[index], [&](const at::Tensor& captured) {
      torch::jit::Stack operands{captured, *next++, false};
      Call(copy, copying).run(operands);
    });
  }
}

}  // namespace emulator
