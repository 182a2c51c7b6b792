// What a CUDA graph holds of torch's operators, and the memory that it keeps. graphs.py holds its kernels.
//
// Work is done as it is captured, since results need their shapes. A GPU would not have done it, so each
// block is saved before its first write, and put back when the capture ends.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "host_view.h"

namespace emulator {

class Graph {
 public:
  struct Node {
    c10::OperatorHandle op;
    c10::DispatchKey host_key;
    torch::jit::Stack arguments;
    torch::jit::Stack results;
  };

  static inline Graph* capturing = nullptr;
  std::vector<Node> nodes;

  ~Graph() {
    for (Block* block : pool_) Memory::get().release(block);
  }

  void begin() {
    capturing = this;
    Memory::get().retain_in(&pool_);
  }

  void end() {
    capturing = nullptr;
    Memory::get().retain_in(nullptr);
    for (auto& [block, saved] : saved_) {
      std::memcpy(block->start, saved.content.data(), block->size);
      block->may_hold_nans = saved.may_hold_nans;
      Memory::get().release(block);
    }
    saved_.clear();
  }

  // A result that is new has no earlier content. It gets bytes that are NaN in any float.
  void save(Block& block, bool is_new = false) {
    if (saved_.contains(&block)) return;
    ++block.holders;
    auto content = is_new ? std::string(block.size, char(0xFF)) : std::string(block.start, block.size);
    saved_[&block] = {std::move(content), block.may_hold_nans};
  }

  // As a graph keeps a value: a tensor by its address and layout, and one on the host by its content.
  static c10::IValue kept(const c10::IValue& value) {
    if (value.isTensorList() || value.isOptionalTensorList()) {
      auto list = value.toList().copy();
      for (size_t at = 0; at < list.size(); ++at) list.set(at, kept(list.get(at)));
      return list;
    }
    if (!value.isTensor() || !value.toTensor().defined() || value.toTensor().layout() != c10::kStrided)
      return value;
    const at::Tensor& tensor = value.toTensor();
    if (tensor.is_cuda()) return HostView::like(tensor, tensor.storage(), c10::DispatchKey::CUDA);
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return value;
    at::Tensor alias = HostView::like(tensor, tensor.storage(), c10::DispatchKey::CPU);
    return Memory::get().block_at(tensor.storage().data()) ? alias : alias.clone();  // Pinned, or not.
  }

 private:
  struct Saved {
    std::string content;
    bool may_hold_nans;
  };
  std::vector<Block*> pool_;  // Those that were allocated during the capture, which a replay uses again.
  std::map<Block*, Saved> saved_;
};

}  // namespace emulator
