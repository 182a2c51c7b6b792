// All that a running launch holds: its blocks, their warps, and the regions of memory that they reach.
#pragma once

#include <array>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "history.h"
#include "program.h"

namespace ptx {

struct Abort {};  // Ends the launch. A finding or a Python exception says why.

// An allocation, a shared variable, the parameters, or a warp's local memory.
struct Region {
  Space space = GLOBAL;
  u64 start = 0, size = 0;
  char* data = nullptr;
  bool may_hold_poison = false;
  bool is_written = false;
  int32_t number = 0;         // Its place in the launch's list, if it is global.
  std::vector<char> content;  // For shared and local memory.
  std::vector<u8> undefined;  // Likewise, a flag for each byte.
  std::vector<u8> footprint;  // If bytes are counted.
  u64 atomic_bytes = 0, itemsize = 1;
  History history;
};

constexpr int32_t NOT_SET = -1, NO_ORIGIN = 0, LOST = INT32_MAX;

// What is known of a register besides its values.
struct Tag {
  Mask undefined = 0;        // The lanes whose values come from memory that nothing has written.
  int32_t origin = NOT_SET;  // The number of the region that a parameter which it derives from points into.
};

// Lanes of a warp that are at the same instruction.
struct Path {
  enum State { READY, WAITING, YIELDED };
  int32_t pc;
  Mask mask;
  State state = READY;
};

struct PendingCopy {
  int lane;
  u32 group;
  int32_t pc;
  u64 address;
  int size;
  Mask undefined_words;
  char data[16];
};

// A warp holds one only while it runs, so warps that meet no barrier use the same memory in turn.
struct Frame {
  std::vector<Lanes> registers;  // The constants come first, in reverse, so that their operands are negative.
  std::vector<Tag> tags;
  const FirstRun* launch = nullptr;  // That whose constants it holds.
  Region local;
};

struct Warp {
  int number = 0;
  Mask live = 0;
  std::vector<Path> paths;
  std::unique_ptr<Frame> frame;
  int barrier = -1;  // The one that it waits at.
  u32 polls = 0;
  bool has_polled = false;
  int32_t undefined_load = -1;  // The latest instruction that read uninitialised memory, and its region.
  u64 undefined_start = 0;
  int32_t last_store = -1;
  Mask last_storers = 0;
  std::vector<PendingCopy> copies;
  std::array<u32, LANES> groups{};  // How many groups of copies each lane has committed.

  // Times before which accesses are known to be done: by this whole warp, by each warp, and for each lane by
  // each other lane. The last stays empty until only some lanes synchronise.
  u32 synced = 0;
  std::array<u32, LANES> warps_synced{};
  std::vector<std::array<u32, LANES>> lanes_synced;
};

struct Barrier {
  Mask arrived = 0;  // One bit for each warp.
  i64 threads = 0;   // That it waits for. With 0, all that have not exited.
  int32_t pc = 0;
  u32 votes = 0, voters = 0;
};

struct Block {
  i64 number = 0;
  std::vector<Warp> warps;
  Mask live_warps = 0;
  std::vector<Region> shared;
  std::array<Barrier, 16> barriers;
  u32 started = 0, synced = 0, fenced = 0, acquired = 0;
  Party exited_storer{-1, 0, 0, 0};  // A thread that stored and then exited, since the last barrier.
};

struct Launch {
  Request& request;
  std::deque<Region> regions{1};  // From 1, since 0 is `NO_ORIGIN`.
  std::map<u64, Region*> by_start;
  Region parameters;
  std::vector<std::array<Lanes, 3>> thread_indices;  // For each warp.
  std::vector<u32> released;                         // For each block, as `Warp::synced`.
  u32 now = 1;                                       // It advances whenever threads synchronise.
  i64 blocks_started = 0;
  u64 changes = 0;  // Of memory, which tell a thread that is waiting from one that is stuck.
  i64 work = 0;
  bool checks_races = true;

  explicit Launch(Request& given) : request(given) {}

  u32 tick() {
    checks_races &= now != UINT32_MAX;
    return ++now;
  }

  // The allocation that holds this address, or null.
  Region* region_at(u64 address) {
    auto after = by_start.upper_bound(address);
    if (after != by_start.begin()) {
      Region* known = std::prev(after)->second;
      if (address - known->start < known->size) return known;
    }
    Region found;
    if (!request.find_block(address, &found.start, &found.size, &found.may_hold_poison)) return nullptr;
    found.data = reinterpret_cast<char*>(found.start);
    found.number = regions.size();
    Region& added = regions.emplace_back(std::move(found));
    return by_start[added.start] = &added;
  }

  // Once for each problem at each pair of instructions. The last place is kept for one that ends the launch.
  void report(const Finding& finding) {
    auto& found = request.findings;
    for (i64 index = 0; index < found.count; ++index) {
      const Finding& earlier = found.items[index];
      if (earlier.problem == finding.problem && earlier.party.instruction == finding.party.instruction &&
          earlier.other.instruction == finding.other.instruction)
        return;
    }
    if (finding.problem >= MISALIGNED || found.count + 1 < found.room) *found.next() = finding;
    if (finding.problem >= MISALIGNED) throw Abort{};
  }
};

// One instruction, on some lanes of a warp.
struct Step {
  Launch& launch;
  Block& block;
  Warp& warp;
  Lanes* registers;
  Tag* tags;
  const Instruction* op = nullptr;
  const int32_t* operands = nullptr;
  int32_t pc = 0;
  Mask mask = 0;
  Mask undefined_guard = 0;

  Step(Launch& in, Block& of, Warp& by)
      : launch(in),
        block(of),
        warp(by),
        registers(by.frame->registers.data() + in.request.constant_count),
        tags(by.frame->tags.data() + in.request.constant_count) {}

  void move_to(int32_t place, Mask lanes) {
    pc = place;
    mask = lanes;
    op = launch.request.code + place;
    operands = launch.request.operands + op->first;
  }

  const u64* values(int32_t operand) const { return registers[operand].of; }
  const u64* source(int index) const { return values(operands[op->results + index]); }
  Tag source_tag(int index) const { return tags[operands[op->results + index]]; }
  u64* result(int index) const { return registers[operands[index]].of; }
  int first_lane() const { return __builtin_ctz(mask); }

  void tag_result(int index, Mask undefined, int32_t origin = NO_ORIGIN) const {
    Tag& tag = tags[operands[index]];
    tag.undefined = (tag.undefined & ~mask) | ((undefined | undefined_guard) & mask);
    tag.origin = mask == warp.live || tag.origin == NOT_SET || tag.origin == origin ? origin : LOST;
  }

  void set_result(int index, const u64* computed, Mask undefined = 0, int32_t origin = NO_ORIGIN) const {
    u64* __restrict out = result(index);
    const u64 lanes = mask;
    if (mask == warp.live) {
      std::copy_n(computed, LANES, out);
    } else {
      for (u64 lane = 0; lane < LANES; ++lane) out[lane] = lanes >> lane & 1 ? computed[lane] : out[lane];
    }
    tag_result(index, undefined, origin);
  }

  Party party(int lane, Touch touch = READS) const {
    return {pc, block.number, warp.number * LANES + lane, touch};
  }
};

}  // namespace ptx
