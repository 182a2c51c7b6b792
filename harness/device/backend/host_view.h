// The card's tensors as host tensors on the same memory, for the length of one operator.
//
// The originals are never relabelled, since another thread may be using them.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>

#include "allocator.h"

namespace emulator {

class HostView {
 public:
  c10::Storage on_host(const c10::Storage& storage) {
    for (auto& [card, host] : storages_) {
      if (card.is_alias_of(storage)) return host;
    }
    c10::DataPtr same(const_cast<void*>(storage.data()), c10::Device(c10::DeviceType::CPU));
    c10::Storage host({}, storage.nbytes(), std::move(same), c10::GetCPUAllocator(), storage.resizable());
    storages_.emplace_back(storage, host);
    return host;
  }

  at::Tensor on_host(const at::Tensor& tensor) {
    for (auto& [card, host] : tensors_) {
      if (card.is_same(tensor)) return host;
    }
    tensors_.emplace_back(tensor, like(tensor, on_host(tensor.storage()), c10::DispatchKey::CPU));
    return tensors_.back().second;
  }

  // Gives the originals the memory, the shape and the storage that an operator has given their views.
  void write_back() {
    for (auto& [card, host] : storages_) {
      if (host.data() != card.data()) {
        card.set_data_ptr_noswap(Memory::get().adopt(std::move(host.mutable_data_ptr()), host.nbytes()));
        host.set_data_ptr_noswap({card.mutable_data(), c10::Device(c10::DeviceType::CPU)});
      }
      if (host.nbytes() != card.nbytes()) card.set_nbytes(host.nbytes());
    }
    for (auto& [card, host] : tensors_) {
      c10::Storage storage = on_card(host.storage(), false);
      auto* original = card.unsafeGetTensorImpl();
      if (!storage.is_alias_of(card.storage())) original->set_storage_keep_dtype(std::move(storage));
      if (host.sizes() != card.sizes() || host.strides() != card.strides() ||
          host.storage_offset() != card.storage_offset()) {
        original->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
      }
    }
  }

  // For a result: the original if it is a view of one, and otherwise a new tensor on the card.
  at::Tensor on_card(const at::Tensor& result) {
    for (auto& [card, host] : tensors_) {
      if (host.is_same(result)) return card;
    }
    const bool is_unshared = result.use_count() == 1 && result.storage().use_count() == 1;
    return like(result, on_card(result.storage(), is_unshared), c10::DispatchKey::CUDA);
  }

 private:
  c10::SmallVector<std::pair<c10::Storage, c10::Storage>, 6> storages_;
  c10::SmallVector<std::pair<at::Tensor, at::Tensor>, 6> tensors_;

  c10::Storage on_card(const c10::Storage& storage, bool may_take) {
    for (auto& [card, host] : storages_) {
      if (host.is_alias_of(storage)) return card;
    }
    const size_t size = storage.data() ? storage.nbytes() : 0;
    c10::DataPtr memory = may_take ? Memory::get().adopt(std::move(storage.mutable_data_ptr()), size)
                                   : Memory::get().allocate(size, false);
    if (!may_take && size) std::memcpy(memory.get(), storage.data(), size);
    c10::Storage card({}, size, std::move(memory), CardAllocator::get(), true);
    storages_.emplace_back(card, storage);
    return card;
  }

 public:
  static at::Tensor like(const at::Tensor& model, c10::Storage storage, c10::DispatchKey key) {
    auto made =
        at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), model.dtype());
    auto* impl = made.unsafeGetTensorImpl();
    impl->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
    if (model.is_conj()) impl->_set_conj(true);
    if (model.is_neg()) impl->_set_neg(true);
    return made;
  }
};

}  // namespace emulator
