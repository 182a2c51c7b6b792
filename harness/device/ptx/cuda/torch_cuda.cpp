// The parts of libc10_cuda and libtorch_cuda that extensions use, on top of the emulated device.
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

extern "C" int64_t harness_forward(const char* name, const int64_t* arguments);

namespace {

const c10::Device CARD(c10::kCUDA, 0);

c10::impl::VirtualGuardImpl guard() { return c10::impl::VirtualGuardImpl(c10::kCUDA); }

int attribute(cudaDeviceAttr which) {
  int value = 0;
  cudaDeviceGetAttribute(&value, which, 0);
  return value;
}

// torch's caching allocator has dozens of virtual functions, which differ between versions. This has those of
// a plain allocator, and then refusals where the others would be.
struct CachingAllocator : c10::Allocator{c10::DataPtr allocate(size_t size)
                                             override{return c10::GetAllocator(c10::kCUDA)->allocate(size);
}  // namespace
void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }

#define REFUSE_1(N) \
  virtual void refuse_##N() { harness_forward("c10::cuda::CUDACachingAllocator", nullptr); }
#define REFUSE_4(N) REFUSE_1(N##0) REFUSE_1(N##1) REFUSE_1(N##2) REFUSE_1(N##3)
#define REFUSE_16(N) REFUSE_4(N##0) REFUSE_4(N##1) REFUSE_4(N##2) REFUSE_4(N##3)
REFUSE_16(0) REFUSE_16(1) REFUSE_16(2) REFUSE_16(3) REFUSE_16(4)
}
caching_allocator;

}  // namespace

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int device) {
  if (device) return cudaErrorInvalidDevice;
  *card = {};
  const int64_t name = reinterpret_cast<int64_t>(card->name);
  harness_forward("harness_card_name", &name);
  size_t free = 0;
  cudaMemGetInfo(&free, &card->totalGlobalMem);
  for (int axis = 0; axis < 3; ++axis) {
    card->maxThreadsDim[axis] = attribute(cudaDeviceAttr(cudaDevAttrMaxBlockDimX + axis));
    card->maxGridSize[axis] = attribute(cudaDeviceAttr(cudaDevAttrMaxGridDimX + axis));
  }
  card->major = attribute(cudaDevAttrComputeCapabilityMajor);
  card->minor = attribute(cudaDevAttrComputeCapabilityMinor);
  card->warpSize = attribute(cudaDevAttrWarpSize);
  card->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  card->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  card->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  card->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  card->regsPerBlock = card->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  card->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  card->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  card->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  card->reservedSharedMemPerBlock = attribute(cudaDevAttrReservedSharedMemoryPerBlock);
  card->totalConstMem = attribute(cudaDevAttrTotalConstantMemory);
  card->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  card->cooperativeLaunch = card->unifiedAddressing = card->canMapHostMemory = card->concurrentKernels = 1;
  return cudaSuccess;
}

namespace c10::cuda {

std::atomic<CUDACachingAllocator::CUDAAllocator*> CUDACachingAllocator::allocator =
    reinterpret_cast<CUDACachingAllocator::CUDAAllocator*>(&caching_allocator);

DeviceIndex device_count() noexcept { return 1; }
DeviceIndex device_count_ensure_non_zero() { return 1; }
DeviceIndex current_device() { return 0; }
void set_device(DeviceIndex device, bool) { C10_CUDA_CHECK(cudaSetDevice(device)); }
void device_synchronize() { cudaDeviceSynchronize(); }
void warn_or_error_on_sync() {}
cudaError_t GetDeviceCount(int* count) { return cudaGetDeviceCount(count); }
cudaError_t GetDevice(DeviceIndex* device) {
  *device = 0;
  return cudaSuccess;
}
cudaError_t SetDevice(DeviceIndex device, bool) { return device ? cudaErrorInvalidDevice : cudaSuccess; }
cudaError_t MaybeSetDevice(DeviceIndex device) { return SetDevice(device); }
DeviceIndex ExchangeDevice(DeviceIndex device) { return guard().exchangeDevice({kCUDA, device}).index(); }
DeviceIndex MaybeExchangeDevice(DeviceIndex device) { return ExchangeDevice(device); }
void SetTargetDevice() {}

void c10_cuda_check_implementation(int32_t error, const char*, const char*, uint32_t, bool) {
  if (!error) return;
  cudaGetLastError();
  TORCH_CHECK(false, "CUDA error: ", cudaGetErrorString(cudaError_t(error)));
}

cudaStream_t CUDAStream::stream() const { return reinterpret_cast<cudaStream_t>(id()); }
CUDAStream getCurrentCUDAStream(DeviceIndex) { return CUDAStream(guard().getStream(CARD)); }
CUDAStream getDefaultCUDAStream(DeviceIndex) { return CUDAStream(guard().getDefaultStream(CARD)); }
CUDAStream getStreamFromPool(bool, DeviceIndex) { return CUDAStream(guard().getNewStream(CARD)); }
CUDAStream getStreamFromPool(int, DeviceIndex) { return CUDAStream(guard().getNewStream(CARD)); }
CUDAStream getStreamFromExternal(cudaStream_t stream, DeviceIndex) {
  return CUDAStream(Stream(Stream::UNSAFE, CARD, reinterpret_cast<StreamId>(stream)));
}
void setCurrentCUDAStream(CUDAStream stream) { guard().exchangeStream(stream); }

}  // namespace c10::cuda

namespace at::cuda {

cudaDeviceProp* getDeviceProperties(c10::DeviceIndex) {
  static cudaDeviceProp card;
  if (!card.warpSize) cudaGetDeviceProperties(&card, 0);
  return &card;
}
cudaDeviceProp* getCurrentDeviceProperties() { return getDeviceProperties(0); }
int warp_size() { return getDeviceProperties(0)->warpSize; }
c10::Allocator* getCUDADeviceAllocator() { return c10::GetAllocator(c10::kCUDA); }

const Generator& detail::getDefaultCUDAGenerator(DeviceIndex) {
  return at::detail::getCUDAHooks().getDefaultGenerator(0);
}

}  // namespace at::cuda

namespace at {

c10::DeviceType CUDAGeneratorImpl::device_type() { return c10::kCUDA; }

// The object is really the device's own generator, so only its virtual functions are used.
std::pair<uint64_t, uint64_t> CUDAGeneratorImpl::philox_engine_inputs(uint64_t increment) {
  c10::GeneratorImpl* volatile generator = this;
  const uint64_t offset = generator->get_offset();
  generator->set_offset(offset + (increment + 3) / 4 * 4);
  return {generator->current_seed(), offset};
}

PhiloxCudaState CUDAGeneratorImpl::philox_cuda_state(uint64_t increment) {
  const auto [seed, offset] = philox_engine_inputs(increment);
  return PhiloxCudaState(seed, offset);
}

}  // namespace at
