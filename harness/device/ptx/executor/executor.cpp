// Runs a launch: block after block, and in each block warp after warp. binding.py calls this.
//
// A block stays unfinished while the next one starts only if it is waiting for that one, as in a barrier
// across the grid.
#include <utility>

#include "accesses.h"
#include "arithmetic.h"
#include "collectives.h"
#include "warps.h"

namespace ptx {
namespace {

constexpr i64 MOST_IDLE_TURNS = 1 << 19;
constexpr size_t MOST_KEPT_FRAMES = 64;

// From earlier warps and launches, since fresh pages cost more than most kernels do.
std::vector<std::unique_ptr<Frame>> spare_frames;

std::unique_ptr<Frame> fresh_frame(const Request& request) {
  std::unique_ptr<Frame> frame;
  if (spare_frames.empty()) {
    frame = std::make_unique<Frame>();
  } else {
    frame = std::move(spare_frames.back());
    spare_frames.pop_back();
  }
  const size_t count = request.constant_count + request.register_count;
  if (std::exchange(frame->launch, request.first_runs) != request.first_runs) {
    frame->registers.resize(std::max(frame->registers.size(), count));
    std::reverse_copy(request.constants, request.constants + request.constant_count,
                      frame->registers.begin());
  }
  frame->tags.resize(count);
  std::fill_n(std::fill_n(frame->tags.data(), request.constant_count, Tag{0, NO_ORIGIN}),
              request.register_count, Tag{});
  Region& local = frame->local;
  local.space = LOCAL;
  local.start = u64(LOCAL) << SPACE_SHIFT;
  local.size = request.local_bytes;
  local.content.assign(LANES * local.size, 0);
  local.undefined.assign(LANES * local.size, 0);
  local.data = local.content.data();
  return frame;
}

class Scheduler {
 public:
  explicit Scheduler(Launch& launch) : launch_(launch), request_(launch.request) {
    threads_ = request_.block[0] * request_.block[1] * request_.block[2];
    launch.thread_indices.resize((threads_ + LANES - 1) / LANES);
    for (i64 thread = 0; thread < threads_; ++thread) {
      for (i64 axis = 0, rest = thread; axis < 3; rest /= request_.block[axis++])
        launch.thread_indices[thread / LANES][axis].of[thread % LANES] = rest % request_.block[axis];
    }
    launch.parameters.space = PARAMETERS;
    launch.parameters.start = u64(PARAMETERS) << SPACE_SHIFT;
    launch.parameters.size = request_.parameter_bytes;
    launch.parameters.data = request_.parameters;
    launch.checks_races = !request_.runs_corners_only;
  }

  void run() {
    i64 idle_turns = 0, next_check = 0;
    bool is_stalled = false;
    while (true) {
      const bool has_room = i64(running_.size()) < request_.resident_blocks;
      // One more block each time would take a time that grows with the square of their number.
      for (size_t more = std::max<size_t>(running_.size(), 1); more && has_room; --more) {
        if ((is_stalled || running_.empty()) && i64(running_.size()) < request_.resident_blocks)
          start_block();
      }
      if (running_.empty()) return;
      const u64 changes = launch_.changes;
      for (auto& block : running_) give_turn(*block);
      is_stalled = launch_.changes == changes;
      idle_turns = is_stalled ? idle_turns + running_.size() : 0;
      if (idle_turns > MOST_IDLE_TURNS) give_up();
      for (auto& block : running_) {
        if (!block->live_warps) finished_.push_back(std::move(block));
      }
      std::erase(running_, nullptr);
      if (launch_.work >= next_check) {
        check_limits(launch_);
        next_check = launch_.work + WORK_BETWEEN_CHECKS;
      }
    }
  }

 private:
  Launch& launch_;
  Request& request_;
  i64 threads_;
  i64 next_[3] = {};
  std::vector<std::unique_ptr<Block>> running_, finished_;

  // The number of the next block to run, or -1.
  i64 take_number() {
    const i64* grid = request_.grid;
    if (next_[2] == grid[2]) return -1;
    const i64 number = next_[0] + grid[0] * (next_[1] + grid[1] * next_[2]);
    for (int axis = 0; axis < 3; ++axis) {
      next_[axis] = request_.runs_corners_only ? std::max(next_[axis] + 1, grid[axis] - 1) : next_[axis] + 1;
      if (next_[axis] < grid[axis] || axis == 2) break;
      next_[axis] = 0;
    }
    return number;
  }

  void start_block() {
    const i64 number = take_number();
    if (number < 0) return;
    if (finished_.empty()) finished_.push_back(std::make_unique<Block>());
    Block& block = *running_.emplace_back(std::move(finished_.back()));
    finished_.pop_back();
    ++launch_.blocks_started;
    block.number = number;
    block.started = launch_.tick();
    block.synced = block.fenced = block.acquired = 0;
    block.exited_storer.instruction = -1;
    block.barriers = {};
    block.shared.resize(request_.shared_count);
    for (i64 index = 0; index < request_.shared_count; ++index) {
      Region& region = block.shared[index];
      region.space = SHARED;
      region.start = u64(SHARED) << SPACE_SHIFT | (index + 1) << SHARED_SHIFT;
      region.size = request_.shared_sizes[index];
      region.content.assign(region.size, char(0xFF));
      region.undefined.assign(region.size, 0xFF);
      region.data = region.content.data();
    }
    const int warps = launch_.thread_indices.size();
    block.warps.resize(warps);
    block.live_warps = arithmetic::low_bits(warps);
    for (int index = 0; index < warps; ++index) {
      Warp& warp = block.warps[index];
      auto paths = std::move(warp.paths);
      warp = {};
      warp.number = index;
      warp.live = arithmetic::low_bits(std::min<i64>(threads_ - index * LANES, LANES));
      warp.paths = std::move(paths);
      warp.paths.assign(1, {0, warp.live});
    }
  }

  void give_turn(Block& block) {
    bool has_run = false;
    for_lanes(block.live_warps, [&](int index) {
      Warp& warp = block.warps[index];
      if (warp.barrier >= 0) return;
      has_run = true;
      if (!warp.frame) warp.frame = fresh_frame(request_);
      WarpRunner(launch_, block, warp).run();
      if (warp.live) return;
      ++launch_.changes;
      block.live_warps &= ~(1u << index);
      if (spare_frames.size() < MOST_KEPT_FRAMES) spare_frames.push_back(std::move(warp.frame));
      warp.frame.reset();
      for (size_t number = 0; number < block.barriers.size(); ++number)
        barriers::release_if_complete(launch_, block, number);
    });
    if (!has_run) give_up(&block);
  }

  void give_up(Block* block = nullptr) {
    if (!block) block = running_[0].get();
    const Warp& warp = block->warps[__builtin_ctz(block->live_warps)];
    const Path& path = warp.paths[0];
    const i64 thread = warp.number * LANES + __builtin_ctz(path.mask);
    const Party party{path.pc - (warp.barrier >= 0), block->number, thread, READS};
    launch_.report({NEVER_ENDS, party, {-1, 0, 0, 0}, 0, 0, 0});
  }
};

void list_moved(Launch& launch) {
  for (const Region& region : launch.regions) {
    Moved* moved = region.footprint.empty() ? nullptr : launch.request.moved.next();
    if (!moved) continue;
    *moved = {region.start, region.size, 0, 0, 0, region.itemsize};
    for (u8 flags : region.footprint) {
      moved->loaded += (flags & accesses::LOADED) != 0;
      moved->stored += (flags & accesses::STORED) != 0;
      moved->accumulated += (flags & accesses::UPDATED) != 0;
    }
    if (region.atomic_bytes <= moved->accumulated) moved->accumulated = 0;
  }
}

}  // namespace

extern "C" {

// Null past the last one.
[[gnu::visibility("default")]] const char* operation_name(size_t number) {
  if (operations.empty()) {
    arithmetic::define_all();
    accesses::define_all();
    collectives::define_all();
    define("barrier", Kind::BARRIER);
    define("branch", Kind::BRANCH);
    define("exit", Kind::EXIT);
  }
  return number < operations.size() ? operations[number].name.c_str() : nullptr;
}

// False if there was not enough memory.
[[gnu::visibility("default")]] bool execute(Request* request) {
  Launch launch(*request);
  for (auto& frame : spare_frames) frame->launch = nullptr;
  try {
    Scheduler(launch).run();
    list_moved(launch);
  } catch (const Abort&) {
  } catch (const std::bad_alloc&) {
    return false;
  }
  request->work_left -= launch.work;
  return true;
}
}

}  // namespace ptx
