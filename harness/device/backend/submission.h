// Gives one of torch's operators to the current stream: notes what it touches, and captures it if need be.
#pragma once

#include "graph.h"
#include "streams.h"

namespace emulator {

// As `Event` in library.py.
enum Event : int { READ_UNINITIALISED = 0, CANNOT_EXECUTE = 1, STREAM_RACE = 2 };
inline void (*report)(int event, const char* text) = nullptr;

template <class Visit>
void for_tensors(const c10::IValue& value, Visit visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined() && value.toTensor().layout() == c10::kStrided) visit(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    for (const c10::IValue& item : value.toListRef()) for_tensors(item, visit);
  }
}

inline Block* block_of(const at::Tensor& tensor) {
  return tensor.numel() ? Memory::get().block_at(tensor.storage().data()) : nullptr;
}

inline void note_access(Block& block, const Access& access) {
  const std::string race = Timeline::get().note(block, access);
  if (!race.empty()) report(STREAM_RACE, race.c_str());
}

inline void note_access(const at::Tensor& tensor, bool is_write, int stream, const char* name) {
  Block* block = tensor.is_cuda() ? block_of(tensor) : nullptr;
  if (!block) return;
  int64_t span = 1;
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) span += (tensor.size(axis) - 1) * tensor.stride(axis);
  const char* first = static_cast<const char*>(tensor.const_data_ptr());
  const auto shape = tensor.is_non_overlapping_and_dense() ? Access::DENSE : Access::STRIDED;
  note_access(*block, {first, first + span * tensor.itemsize() - 1, shape, is_write, stream, name});
}

// Whether the host has to wait for it: it gives a number, its result's shape depends on values, or it copies.
inline bool synchronises(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
                         bool is_captured) {
  const std::string& name = op.operator_name().name;
  if (name == "aten::copy_") {
    const at::Tensor &to = arguments[0].toTensor(), &from = arguments[1].toTensor();
    if (to.is_cuda() == from.is_cuda() || !to.numel()) return false;
    const bool is_pinned = block_of(to.is_cuda() ? from : to);
    return !arguments[2].toBool() || (!is_pinned && (is_captured || from.is_cuda()));
  }
  if (name == "aten::index" || name == "aten::_index_put_impl_") {
    bool waits = false;
    for_tensors(arguments[1],
                [&](const at::Tensor& index) { waits |= index.is_cpu() || index.itemsize() == 1; });
    // One number under one mask is a `masked_fill_`.
    const bool fills = name != "aten::index" && arguments[2].toTensor().is_cpu();
    return waits && !fills;
  }
  if (name == "aten::repeat_interleave") return arguments.back().isNone();
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
}

class Submission {
 public:
  // Before the operator runs.
  Submission(const c10::OperatorHandle& op, c10::DispatchKey host_key, c10::ArrayRef<c10::IValue> arguments)
      : op_(op), stream_(stream_number(Guard::current)) {
    Timeline& timeline = Timeline::get();
    graph_ = Graph::capturing && timeline.is_capturing(stream_) ? Graph::capturing : nullptr;
    waits_ = synchronises(op, arguments, graph_);
    if (graph_ && waits_) timeline.synchronise(stream_, name());
    timeline.submit(stream_);
    const auto& parameters = op.schema().arguments();
    for (size_t index = 0; index < arguments.size(); ++index) {
      const bool is_written = parameters[index].alias_info() && parameters[index].alias_info()->isWrite();
      for_tensors(arguments[index], [&](const at::Tensor& tensor) {
        note_access(tensor, is_written, stream_, name());
        if (Block* block = graph_ && is_written ? block_of(tensor) : nullptr) graph_->save(*block);
      });
    }
    if (!graph_) return;
    node_ = Graph::Node{op, host_key, {}, {}};
    for (const auto& each : arguments) node_->arguments.push_back(Graph::kept(each));
  }

  void finish(c10::ArrayRef<c10::IValue> results) {
    for (size_t index = 0; index < results.size(); ++index) {
      const bool is_new = !op_.schema().returns()[index].alias_info();
      if (graph_) node_->results.push_back(is_new ? Graph::kept(results[index]) : c10::IValue());
      if (!is_new) continue;
      for_tensors(results[index], [&](const at::Tensor& tensor) {
        note_access(tensor, true, stream_, name());
        if (Block* block = graph_ ? block_of(tensor) : nullptr) graph_->save(*block, true);
      });
    }
    if (graph_) graph_->nodes.push_back(std::move(*node_));
    if (waits_) Timeline::get().synchronise(stream_);
  }

 private:
  const c10::OperatorHandle& op_;
  const int stream_;
  Graph* graph_;
  bool waits_;
  std::optional<Graph::Node> node_;

  const char* name() const { return op_.operator_name().name.c_str(); }
};

}  // namespace emulator
