// A "cuda" device on host memory that torch's dispatcher knows, for a CPU build of torch or a CUDA one.
//
// This file registers its parts, and has the functions that library.py calls. Autocast, autograd, custom
// operators, overrides and subclasses are then torch's own.
#include <ATen/Context.h>
#include <ATen/TensorIterator.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/Copy.h>
#include <ATen/native/DispatchStub.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/native_dropout_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include <set>

#include "fallback.h"

#ifdef HAS_CUDA_TIMER
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#endif

namespace emulator {
namespace {

bool hands_out_default_generator = false;

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  int getNumGPUs() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  c10::DeviceIndex current_device() const override { return 0; }
  void setCurrentDevice(c10::DeviceIndex) const override {}
  void deviceSynchronize(c10::DeviceIndex) const override { Timeline::get().synchronise(); }
  c10::Device getDeviceFromPtr(void*) const override { return CARD; }
  c10::Allocator* getCUDADeviceAllocator() const override { return CardAllocator::get(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return PinnedAllocator::get(); }
  double batchnormMinEpsilonCuDNN() const override { return 0; }
  long versionCuDNN() const override { return 0; }
  std::string showConfig() const override { return "  - An emulated GPU\n"; }

  bool isPinnedPtr(const void* address) const override {
    Block* block = Memory::get().block_at(address);
    return block && block->is_pinned;
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return Philox::by_default(); }
  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    return std::exchange(hands_out_default_generator, false) ? Philox::by_default()
                                                             : at::make_generator<Philox>();
  }
};

// torch makes its hooks once, as it is imported, and offers no way to replace them. Ours have no state, so
// they fit where the old ones stand. That lets a process that has torch already, or its fork, gain the
// device.
void replace_hooks() {
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
}

void check_options(std::optional<c10::Device> device, std::optional<bool> pinned) {
  if (device) check_ordinal(*device);
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
}

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                 std::optional<at::Device> device, std::optional<bool> pinned,
                 std::optional<at::MemoryFormat> format) {
  check_options(device, pinned);
  c10::DispatchKeySet keys(c10::DispatchKey::CUDA);
  at::Tensor made =
      at::detail::empty_generic(size, CardAllocator::get(), keys, c10::dtype_or_default(dtype), format);
  poison::fill(made);
  return made;
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout>, std::optional<at::Device> device,
                         std::optional<bool> pinned) {
  check_options(device, pinned);
  c10::DispatchKeySet keys(c10::DispatchKey::CUDA);
  at::Tensor made = at::detail::empty_strided_generic(size, stride, CardAllocator::get(), keys,
                                                      c10::dtype_or_default(dtype));
  poison::fill(made);
  return made;
}

void record_stream(at::Tensor&, at::Stream) {}

// An override of `copy_` hands what it cannot do back to torch, which then picks a kernel by the device.
void copy_elements(at::TensorIterator& operands, bool non_blocking) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", "");
  static const Traits traits(op, c10::DispatchKey::CPU);
  torch::jit::Stack stack{operands.tensor(0), operands.tensor(1), non_blocking};
  Call(op, traits).run(stack);
}

// Attention always runs as plain operators. It is refused where no back end that is enabled would take it.
int64_t choose_attention(const at::Tensor& query, const at::Tensor&, const at::Tensor&,
                         const std::optional<at::Tensor>& mask, double, bool, std::optional<double>, bool) {
  const auto& context = at::globalContext();
  const bool is_half = query.itemsize() == 2;
  const bool has_mask = mask && mask->defined();
  TORCH_CHECK(context.userEnabledMathSDP() || (context.userEnabledFlashSDP() && is_half && !has_mask) ||
                  (context.userEnabledMemEfficientSDP() && query.itemsize() <= 4) ||
                  (context.userEnabledCuDNNSDP() && is_half),
              "No available kernel. Aborting execution.");
  return static_cast<int64_t>(at::SDPBackend::math);
}

struct NoWarnings final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

// Each of torch's operators that has a kernel for either key, but for those in `own`.
void serve_from_host(c10::DispatchKey card, c10::DispatchKey host, const std::set<std::string>& own) {
  // Composite operators stay as they are, and call the card's. These few would pick a library by the device.
  static const std::set<std::string> composites = {"aten::copy_", "aten::convolution", "aten::_convolution",
                                                   "aten::convolution_backward"};
  const bool is_dense = card == c10::DispatchKey::CUDA;
  auto* library = new torch::Library(torch::Library::IMPL, "aten", card, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
    if (!op) continue;
    if (!op->hasKernelForDispatchKey(host) && !op->hasKernelForDispatchKey(card) &&
        !(is_dense && composites.contains(name.name)))
      continue;
    const std::string text = c10::toString(name);
    if (!is_dense && sparse::is_structural(name.name)) {
      library->impl(text.c_str(),
                    torch::CppFunction::makeFromBoxedFunctor(std::make_unique<StructuralOperator>(host)));
    } else if (!own.contains(text)) {
      library->impl(text.c_str(),
                    torch::CppFunction::makeFromBoxedFunctor(std::make_unique<KnownOperator>(*op, host)));
    }
  }
}

void register_operators() {
  // A CUDA build has kernels of its own, which need a card. torch warns as the first one is replaced.
  NoWarnings handler;
  c10::WarningUtils::WarningHandlerGuard quiet(&handler);
  auto* library =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  std::set<std::string> own;
  auto add = [&](const char* name, auto kernel) {
    library->impl(name, kernel);
    own.insert(std::string("aten::") + name);
  };
  add("empty.memory_format", TORCH_FN(empty));
  add("empty_strided", TORCH_FN(empty_strided));
  add("record_stream", TORCH_FN(record_stream));
  add("_fused_sdp_choice", TORCH_FN(choose_attention));
  // These work on any device.
  add("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  add("view", TORCH_FN(at::native::view));
  add("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  add("unfold", TORCH_FN(at::native::unfold));
  add("native_dropout", TORCH_FN(at::native::native_dropout_cpu));
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);
  at::native::copy_stub.set_cuda_dispatch_ptr(copy_elements);

  serve_from_host(c10::DispatchKey::CUDA, c10::DispatchKey::CPU, own);
  serve_from_host(c10::DispatchKey::SparseCUDA, c10::DispatchKey::SparseCPU, {});
  serve_from_host(c10::DispatchKey::SparseCsrCUDA, c10::DispatchKey::SparseCsrCPU, {});
  auto* others = new torch::Library(torch::Library::IMPL, "_", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  others->fallback(torch::CppFunction::makeFromBoxedFunction<&any_operator>());
}

// A CUDA build times the steps of DistributedDataParallel with the driver's events. It can do without.
void remove_cuda_timer() {
#ifdef HAS_CUDA_TIMER
  c10d::TimerRegistry()->Register(
      c10::DeviceType::CUDA, [](c10::Device) { return nullptr; }, c10::REGISTRY_PREFERRED);
#endif
}

// Returns null, or why it failed.
template <class Action>
const char* attempt(Action action) {
  static thread_local std::string failure;
  try {
    action();
    return nullptr;
  } catch (const c10::Error& error) {
    failure = error.what_without_backtrace();
  } catch (const std::exception& error) {
    failure = error.what();
  }
  return failure.c_str();
}

}  // namespace

extern "C" {

const char* install(void (*on_event)(int, const char*)) {
  return attempt([&] {
    report = on_event;
    replace_hooks();
    c10::impl::DeviceGuardImplRegistrar(c10::DeviceType::CUDA, new Guard);
    c10::SetAllocator(c10::DeviceType::CUDA, CardAllocator::get(), UINT8_MAX);
    register_operators();
    remove_cuda_timer();
  });
}

bool has_side_streams() { return Guard::handed_out; }
bool pause_timeline(bool is_paused) { return std::exchange(Timeline::is_paused, is_paused); }
void submit(int64_t stream) { Timeline::get().submit(stream_number(stream)); }

void note_kernel_access(const char* first, const char* last, Access::Shape shape, bool is_write,
                        int64_t stream, const char* name) {
  static auto* names = new std::set<std::string>;  // An access outlives its caller's text.
  if (Block* block = Memory::get().block_at(first))
    note_access(*block,
                {first, last, shape, is_write, stream_number(stream), names->emplace(name).first->c_str()});
}

const char* begin_capture(int64_t stream, Graph** graph) {
  return attempt([&] {
    Timeline::get().begin_capture(stream_number(stream));
    (*graph = new Graph)->begin();
  });
}

const char* end_capture() {
  Graph::capturing->end();
  return Timeline::get().end_capture();
}

const char* replay_graph(const Graph* graph, size_t from, size_t to) {
  return attempt([&] {
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    c10::impl::ExcludeDispatchKeyGuard below_modes(c10::python_ks);
    for (; from < to; ++from) replay(graph->nodes[from]);
  });
}

void save_for_capture(const void* address) {
  if (Block* block = Memory::get().block_at(address)) Graph::capturing->save(*block);
}

bool is_capturing(int64_t stream) { return Timeline::get().is_capturing(stream_number(stream)); }
size_t graph_size(const Graph* graph) { return graph->nodes.size(); }
void free_graph(Graph* graph) { delete graph; }

// The next `torch.Generator("cuda")` is the default one, which Python has no other way to get.
void hand_out_default_generator() { hands_out_default_generator = true; }

int set_fresh(int fresh) { return Memory::get().fresh.exchange(fresh); }
int take_roundings() { return roundings.exchange(0); }
size_t take_breach() { return Memory::get().take_breach(); }
size_t list_blocks(size_t* found, size_t room) { return Memory::get().list(found, room); }
size_t held_bytes() { return Memory::get().held_and_peak(false).first; }
size_t peak_bytes(bool resets) { return Memory::get().held_and_peak(resets).second; }

bool may_hold_poison(const void* address) {
  Block* block = Memory::get().block_at(address);
  return block && block->may_hold_nans;
}

// The executor of PTX calls this directly.
bool find_block(const void* address, char** start, size_t* size, bool* may_hold_poison) {
  Block* block = Memory::get().block_at(address);
  if (!block) return false;
  *start = block->start;
  *size = block->size;
  *may_hold_poison = block->may_hold_nans;
  return true;
}

// Moves a storage to a block of another size, keeping what fits.
void resize_storage(c10::StorageImpl* storage, size_t size) {
  c10::DataPtr resized = CardAllocator::get()->allocate(size);
  if (resized && storage->data())
    std::memcpy(resized.get(), storage->data(), std::min(size, storage->nbytes()));
  storage->set_data_ptr_noswap(std::move(resized));
  storage->set_nbytes(size);
}
}

}  // namespace emulator
