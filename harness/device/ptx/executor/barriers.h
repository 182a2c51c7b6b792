// The barriers of a block. Threads that have exited no longer count, as on the card.
#pragma once

#include <utility>

#include "operations.h"
#include "races.h"

namespace ptx::barriers {

enum Variant { WAIT, ONLY_ARRIVE, COUNT_VOTES };

inline void release(Launch& launch, Block& block, int number) {
  const Barrier barrier = std::exchange(block.barriers[number], {});
  if (barrier.threads) {
    races::order_warps(launch, block, barrier.arrived, number);
  } else {
    block.synced = launch.tick();
    // Python decides whether that store lies past the barrier, or on a path of its own.
    if (block.exited_storer.instruction > barrier.pc)
      launch.report({SKIPPED_BARRIER, {barrier.pc, block.number, 0, READS}, block.exited_storer, 0, 0, 0});
    block.exited_storer.instruction = -1;
  }
  for_lanes(barrier.arrived, [&](int index) {
    Warp& warp = block.warps[index];
    if (warp.barrier != number) return;
    warp.barrier = -1;
    warp.last_store = -1;
    Step step(launch, block, warp);
    for (const Path& path : warp.paths) {
      step.move_to(path.pc - 1, path.mask);
      if (operations[step.op->operation].kind != Kind::BARRIER || step.op->variant != COUNT_VOTES) continue;
      Lanes all;
      std::fill_n(all.of, LANES, barrier.votes);
      step.set_result(0, all.of);
      std::fill_n(all.of, LANES, barrier.voters);
      step.set_result(1, all.of);
    }
  });
}

inline void release_if_complete(Launch& launch, Block& block, int number) {
  const Barrier& barrier = block.barriers[number];
  if (!barrier.arrived) return;
  const bool has_all = !(block.live_warps & ~barrier.arrived);
  if (has_all || (barrier.threads && std::popcount(barrier.arrived) * LANES >= barrier.threads))
    release(launch, block, number);
}

// The sources are the barrier's number, how many threads it waits for, and each thread's vote.
inline void arrive(Step& step) {
  const int number = step.source(0)[step.first_lane()] % step.block.barriers.size();
  Barrier& barrier = step.block.barriers[number];
  barrier.arrived |= 1u << step.warp.number;
  barrier.threads = u32(step.source(1)[step.first_lane()]);
  barrier.pc = step.pc;
  barrier.votes += std::popcount(true_lanes(step.source(2)) & step.mask);
  barrier.voters += std::popcount(step.mask);
  if (step.op->variant != ONLY_ARRIVE) step.warp.barrier = number;
  ++step.launch.changes;
  release_if_complete(step.launch, step.block, number);
}

}  // namespace ptx::barriers
