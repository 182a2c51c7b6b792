// Who last touched each part of a region, from which races are found.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <memory>
#include <new>

#include "program.h"

namespace ptx {

struct Visit {
  static constexpr int THREAD_BITS = 10;
  static constexpr u32 BLOCKS = 1 << (32 - THREAD_BITS);  // Blocks this far apart pass for the same one.

  u32 time;  // 0 if there was none.
  u32 who;
  u32 pc : 29;
  u32 touch : 2;
  u32 is_agreed : 1;  // Several threads wrote the same value, so it does not matter whose is read.

  u32 block() const { return who >> THREAD_BITS; }
  u32 thread() const { return who & ((1 << THREAD_BITS) - 1); }
};

// A cell is as large as the smallest access so far.
class History {
 public:
  static constexpr u64 MOST_CELLS = 1 << 23;  // The rest of a larger region is not checked.

  int shift = 64;
  u64 cells = 0;
  Visit* writes = nullptr;
  Visit* reads = nullptr;  // Two for each cell: the latest, and the most distant one that is not before it.

  void prepare(u64 size, int bytes, bool is_read) {
    if (bytes >> std::min(shift, 31) == 0) refine(size, std::countr_zero(u32(bytes)));
    if (is_read && !reads) reads = (reads_ = zeros(2 * cells)).get();
  }

 private:
  struct Free {
    void operator()(Visit* visits) const { free(visits); }
  };
  using Visits = std::unique_ptr<Visit, Free>;
  Visits writes_, reads_;

  // Large ones come as fresh pages, of which only those that are touched cost anything.
  static Visits zeros(u64 count) {
    Visits made(static_cast<Visit*>(calloc(count + 1, sizeof(Visit))));
    if (!made) throw std::bad_alloc();
    constexpr u64 PAGE = 4096, HUGE_PAGE = 2 << 20;
    if (count * sizeof(Visit) > 2 * HUGE_PAGE)
      madvise(reinterpret_cast<void*>(u64(made.get()) / PAGE * PAGE), count * sizeof(Visit), MADV_HUGEPAGE);
    return made;
  }

  Visits split(const Visit* coarse, int width, int by) const {
    Visits fine = zeros(cells * width);
    for (u64 cell = 0; coarse && cell < cells; ++cell) {
      const Visit* from = coarse + (cell >> by) * width;
      if (from->time) std::copy_n(from, width, fine.get() + cell * width);
    }
    return fine;
  }

  void refine(u64 size, int finer) {
    const int by = shift - finer;
    shift = finer;
    cells = std::min((size + (u64(1) << shift) - 1) >> shift, MOST_CELLS);
    writes = (writes_ = split(writes, 1, by)).get();
    if (reads) reads = (reads_ = split(reads, 2, by)).get();
  }
};

}  // namespace ptx
