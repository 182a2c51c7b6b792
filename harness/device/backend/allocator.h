// The card's memory. It is host memory, and every block is listed so that an address leads to its block.
//
// The blocks that it allocates itself lie between guard bands, and may start out poisoned. The results of the
// CPU's kernels are adopted as they are, which saves copying them.
#pragma once

#include <c10/core/Allocator.h>
#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

namespace emulator {

inline const c10::Device CARD(c10::DeviceType::CUDA, 0);

// As `Fresh` in library.py. From 0 to 255 it is the byte that fills fresh memory.
enum Fresh : int { AS_IT_COMES = -1, TRACEABLE_NANS = -2, UNTOUCHED_ZEROS = -3 };

// What a piece of work did to a block. See timeline.h.
struct Access {
  // All bytes from `first` to `last`, those two and some between, or some that are not known. As in
  // library.py.
  enum Shape : int { DENSE, STRIDED, SOMEWHERE };
  const char* first;
  const char* last;
  Shape shape;
  bool is_write;
  int stream;
  const char* name;
  uint64_t time = 0;
  uint64_t capture = 0;
};

struct Block {
  char* start;
  size_t size;
  bool is_pinned = false;
  bool is_mapped = false;
  std::atomic<bool> may_hold_nans = false;  // Those of `TRACEABLE_NANS`.
  c10::DataPtr adopted;                     // Without it, the block has bands.
  std::atomic<int> holders = 1;             // Its storage, and any graph.
  std::vector<Access> accesses = {};
};

class Memory {
 public:
  static constexpr size_t BAND = 512;  // Also the alignment that torch's CUDA allocator gives.
  static constexpr size_t MOST_FILLED = size_t(1) << 30;
  static constexpr char BAND_BYTE = 0x5C;

  std::atomic<int> fresh = AS_IT_COMES;

  static Memory& get() {
    static Memory* memory = [] {  // Never destroyed, since tensors may outlive any static object.
      pthread_atfork([] { get().mutex_.lock(); }, [] { get().mutex_.unlock(); },
                     [] { get().mutex_.unlock(); });
      return new Memory;
    }();
    return *memory;
  }

  c10::DataPtr allocate(size_t size, bool is_pinned) {
    const c10::Device device = is_pinned ? c10::Device(c10::DeviceType::CPU) : CARD;
    if (size == 0) return {nullptr, device};
    const int fill = fresh;
    const bool is_mapped = fill == UNTOUCHED_ZEROS || size > MOST_FILLED;
    void* whole = nullptr;
    if (is_mapped) {
      whole = mmap(nullptr, size + 2 * BAND, PROT_READ | PROT_WRITE,
                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    } else if (posix_memalign(&whole, BAND, size + 2 * BAND)) {
      whole = MAP_FAILED;
    }
    TORCH_CHECK_WITH(OutOfMemoryError, whole != MAP_FAILED, "CUDA out of memory. Tried to allocate ", size,
                     " bytes");
    auto* block = new Block{static_cast<char*>(whole) + BAND, size, is_pinned, is_mapped, false, {}};
    paint_bands(*block);
    if (fill >= 0 && !is_mapped) std::memset(block->start, fill, size);
    return listed(block, device);
  }

  c10::DataPtr adopt(c10::DataPtr host, size_t size) {
    if (!host || size == 0) return {nullptr, CARD};
    char* start = static_cast<char*>(host.get());
    return listed(new Block{start, size, false, false, false, std::move(host)}, CARD);
  }

  // The caller must keep the block alive, as a tensor in it does.
  Block* block_at(const void* address) {
    std::lock_guard lock(mutex_);
    auto after = blocks_.upper_bound(static_cast<const char*>(address));
    if (after == blocks_.begin()) return nullptr;
    Block* block = std::prev(after)->second;
    return address < block->start + block->size ? block : nullptr;
  }

  // The size of a block whose bands were written to since the last time that this was asked, or 0.
  size_t take_breach() {
    std::lock_guard lock(mutex_);
    for (auto& [start, block] : blocks_) check_bands(*block);
    return std::exchange(breach_, 0);
  }

  // Writes the start and the size of up to `room` blocks, and returns how many there are.
  size_t list(size_t* found, size_t room) {
    std::lock_guard lock(mutex_);
    for (auto each = blocks_.begin(); each != blocks_.end() && room; ++each, --room) {
      *found++ = reinterpret_cast<size_t>(each->first);
      *found++ = each->second->size;
    }
    return blocks_.size();
  }

  std::pair<size_t, size_t> held_and_peak(bool resets_peak) {
    std::lock_guard lock(mutex_);
    if (resets_peak) peak_ = held_;
    return {held_, peak_};
  }

  // From now on, each new block gains this holder. Null ends that.
  void retain_in(std::vector<Block*>* pool) {
    std::lock_guard lock(mutex_);
    pool_ = pool;
  }

  void release(Block* block) {
    if (--block->holders) return;
    {
      std::lock_guard lock(mutex_);
      check_bands(*block);
      blocks_.erase(block->start);
      held_ -= counted(*block);
    }
    if (block->is_mapped) {
      munmap(block->start - BAND, block->size + 2 * BAND);
    } else if (!block->adopted) {
      free(block->start - BAND);
    }
    delete block;
  }

 private:
  std::vector<Block*>* pool_ = nullptr;
  std::mutex mutex_;
  std::map<const char*, Block*> blocks_;
  size_t held_ = 0;
  size_t peak_ = 0;
  size_t breach_ = 0;

  static size_t counted(const Block& block) {
    return block.is_pinned ? 0 : (block.size + BAND - 1) / BAND * BAND;
  }

  static void paint_bands(Block& block) {
    std::memset(block.start - BAND, BAND_BYTE, BAND);
    std::memset(block.start + block.size, BAND_BYTE, BAND);
  }

  void check_bands(Block& block) {
    auto is_whole = [](const char* band) {
      return *band == BAND_BYTE && !std::memcmp(band, band + 1, BAND - 1);
    };
    if (block.adopted || (is_whole(block.start - BAND) && is_whole(block.start + block.size))) return;
    breach_ = block.size;
    paint_bands(block);
  }

  c10::DataPtr listed(Block* block, c10::Device device) {
    std::lock_guard lock(mutex_);
    blocks_[block->start] = block;
    if (pool_) ++pool_->emplace_back(block)->holders;
    held_ += counted(*block);
    peak_ = std::max(peak_, held_);
    return {block->start, block, [](void* freed) { get().release(static_cast<Block*>(freed)); }, device};
  }
};

template <bool IS_PINNED>
struct Allocator final : c10::Allocator {
  static Allocator* get() {
    static auto* allocator = new Allocator;
    return allocator;
  }
  c10::DataPtr allocate(size_t size) override { return Memory::get().allocate(size, IS_PINNED); }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};
using CardAllocator = Allocator<false>;
using PinnedAllocator = Allocator<true>;

}  // namespace emulator
