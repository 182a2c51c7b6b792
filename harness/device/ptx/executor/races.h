// Finds two accesses to one address, of which one changes it, that nothing orders.
//
// Barriers order the threads of a block, and warp operations the lanes that they name. A fence followed by an
// atomic or a volatile store orders a block before whichever later reads with an atomic or a volatile load.
// Volatile accesses are themselves never races, and neither is a write that leaves the value as it was.
#pragma once

#include "state.h"

namespace ptx::races {

// Reads of a tensor are remembered for this many blocks, and after that only once something has written it.
constexpr i64 BLOCKS_BEFORE_READ_ONLY = 16;

inline bool is_before(const Visit& visit, const Step& step, u32 who, Space space) {
  if (!visit.time || visit.who == who) return true;
  const Block& block = step.block;
  if (space == SHARED && visit.time < block.started) return true;  // Another block's, in the same memory.
  if (visit.block() == who >> Visit::THREAD_BITS) {
    if (visit.time < block.synced) return true;
    const Warp& warp = step.warp;
    const int other_warp = visit.thread() / LANES;
    if (visit.time < (other_warp == warp.number ? warp.synced : warp.warps_synced[other_warp])) return true;
    if (other_warp == warp.number && !warp.lanes_synced.empty() &&
        visit.time < warp.lanes_synced[who % LANES][visit.who % LANES])
      return true;
  }
  const auto& released = step.launch.released;
  return visit.time < block.acquired && !released.empty() && visit.time < released[visit.block()];
}

inline bool are_checked(const Step& step, const Region& region, Touch touch) {
  if (region.space > SHARED || !step.launch.checks_races) return false;
  if (step.op->flags & VOLATILE && touch <= WRITES) return false;
  return touch != READS || region.space == SHARED || region.is_written ||
         step.launch.blocks_started <= BLOCKS_BEFORE_READ_ONLY;
}

[[gnu::cold]] inline void report(const Step& step, int lane, Touch touch, const Region& region, u64 offset,
                                 const Visit& earlier) {
  const Party other{earlier.pc, earlier.block(), earlier.thread(), earlier.touch};
  step.launch.report({RACE, step.party(lane, touch), other, region.start, offset, region.size});
}

// `changes` is whether the bytes now differ from what they were.
template <Touch TOUCH>
inline void note(const Step& step, int lane, Region& region, u64 offset, int bytes, bool changes) {
  History& history = region.history;
  history.prepare(region.size, bytes, TOUCH == READS);
  const u32 who = u32(step.block.number) << Visit::THREAD_BITS | (step.warp.number * LANES + lane);
  const Visit mine{step.launch.now, who, u32(step.pc), TOUCH, false};
  auto is_apart = [&](const Visit& visit) { return !is_before(visit, step, who, region.space); };
  const u64 end = std::min((offset + bytes) >> history.shift, history.cells);
  for (u64 cell = offset >> history.shift; cell < end; ++cell) {
    Visit& written = history.writes[cell];
    const bool meets_write = is_apart(written);
    if constexpr (TOUCH == READS) {
      // A plain read is how a loop of compare-and-swap, or a test before an atomic maximum, begins.
      if (meets_write && !written.is_agreed && written.touch != UPDATES)
        report(step, lane, TOUCH, region, offset, written);
      Visit* reads = history.reads + 2 * cell;
      if (is_apart(reads[0]) && (!is_apart(reads[1]) || (reads[0].who ^ who) > (reads[1].who ^ who)))
        reads[1] = reads[0];
      reads[0] = mine;
    } else if (!changes && TOUCH == WRITES && (meets_write || !written.time)) {
      // Where no thread had written yet, later readers get the same value with or without this write.
      if (!written.time) written = mine;
      written.is_agreed |= written.touch == WRITES;
    } else if (changes) {
      if (meets_write && (TOUCH == WRITES || written.touch == WRITES))
        report(step, lane, TOUCH, region, offset, written);
      for (int which = 0; which < 2 && history.reads && TOUCH != UPDATES; ++which) {
        const Visit& read = history.reads[2 * cell + which];
        if (is_apart(read)) report(step, lane, TOUCH, region, offset, read);
      }
      written = mine;
    }
  }
}

// For all lanes of a warp, each at the cell after the last. False, with nothing noted, if any was touched
// before.
inline bool note_first_writes(const Step& step, Region& region, u64 offset, int bytes, const u32* changes) {
  History& history = region.history;
  history.prepare(region.size, bytes, false);
  const u64 first = offset >> history.shift;
  if (history.reads || bytes != 1 << history.shift || first + LANES > history.cells) return false;
  Visit* visits = history.writes + first;
  u32 times = 0;
  for (int lane = 0; lane < LANES; ++lane) times |= visits[lane].time;
  if (times) return false;
  const u32 who = u32(step.block.number) << Visit::THREAD_BITS | step.warp.number * LANES;
  for (u32 lane = 0; lane < LANES; ++lane)
    visits[lane] = {step.launch.now, who + lane, u32(step.pc), WRITES, !changes[lane]};
  return true;
}

inline void order_lanes(Launch& launch, Warp& warp, Mask lanes) {
  const u32 now = launch.tick();
  if (lanes == warp.live) {
    warp.synced = now;
    return;
  }
  warp.lanes_synced.resize(LANES);
  std::array<u32, LANES> known{};
  for_lanes(lanes, [&](int lane) {
    for (int other = 0; other < LANES; ++other)
      known[other] = lanes >> other & 1 ? now : std::max(known[other], warp.lanes_synced[lane][other]);
  });
  for_lanes(lanes, [&](int lane) { warp.lanes_synced[lane] = known; });
}

// `arrived` are the warps that came to a barrier.
inline void order_warps(Launch& launch, Block& block, Mask arrived, int barrier) {
  const u32 now = launch.tick();
  std::array<u32, LANES> known{};
  for_lanes(arrived, [&](int number) {
    for (int other = 0; other < LANES; ++other)
      known[other] =
          arrived >> other & 1 ? now : std::max(known[other], block.warps[number].warps_synced[other]);
  });
  for_lanes(arrived, [&](int number) {
    Warp& warp = block.warps[number];
    if (warp.barrier != barrier) return;  // It only announced itself, and went on.
    warp.synced = now;
    warp.warps_synced = known;
  });
}

inline void fence(Step& step) { step.block.fenced = step.launch.tick(); }

// After any access that other threads may use as a signal.
inline void signal(Step& step, bool reads, bool writes) {
  Launch& launch = step.launch;
  if (writes && step.op->flags & RELEASES) fence(step);
  if (writes && step.block.fenced) {
    const i64* grid = launch.request.grid;
    launch.released.resize(std::min<double>(double(grid[0]) * grid[1] * grid[2], Visit::BLOCKS));
    launch.released[step.block.number % Visit::BLOCKS] = step.block.fenced;
  }
  if (reads) {
    step.block.acquired = launch.tick();
    step.warp.has_polled = true;
  }
}

}  // namespace ptx::races
