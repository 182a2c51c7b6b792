// Runs one warp until all of its lanes have exited or are waiting.
//
// Lanes that branch apart become separate paths. The path that is furthest back runs first, and the code is
// ordered so that paths then meet again where their branches join.
#pragma once

#include <cfenv>

#include "barriers.h"
#include "operations.h"

namespace ptx {

constexpr i64 WORK_OF_AN_INSTRUCTION = 32;
constexpr i64 WORK_BETWEEN_CHECKS = 1 << 26;
constexpr u32 POLLS_IN_A_TURN = 8;

inline int32_t origin_of(Flow flow, const Tag* sources, int count) {
  int32_t origin = NO_ORIGIN;
  for (int index = 0; index < count; ++index) {
    if (sources[index].origin <= NO_ORIGIN) continue;
    const bool is_added = flow == Flow::SUM || (flow == Flow::DIFFERENCE && index == 0) ||
                          (flow == Flow::PRODUCT_AND_SUM && index == 2);
    origin = is_added && origin == NO_ORIGIN ? sources[index].origin : LOST;
  }
  return origin;
}

inline void compute(Step& step, const Operation& operation) {
  static const int MODES[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  const Instruction& op = *step.op;
  const u64* sources[4];
  Tag tags[4];
  Mask undefined = 0;
  int32_t origin = NO_ORIGIN;
  for (int index = 0; index < 4; ++index) {
    const int32_t operand = step.operands[1 + std::min(index, op.sources - 1)];
    sources[index] = step.values(operand);
    tags[index] = step.tags[operand];
    undefined |= tags[index].undefined;
    origin = std::max(origin, tags[index].origin);
  }
  if (undefined && operation.flow == Flow::BITS) undefined = tags[0].undefined & tags[1].undefined;
  if (undefined && operation.flow == Flow::CHOICE) {
    const Mask first = true_lanes(sources[2]);
    undefined = (tags[0].undefined & first) | (tags[1].undefined & ~first) | tags[2].undefined;
  }
  if (origin) origin = origin_of(operation.flow, tags, op.sources);

  Lanes apart;
  u64* out = step.result(0);
  const bool is_whole = step.mask == step.warp.live;
  if (op.flags & ROUNDING) std::fesetround(MODES[op.flags & ROUNDING]);
  operation.compute(op, is_whole ? out : apart.of, sources[0], sources[1], sources[2], sources[3]);
  if (op.flags & ROUNDING) std::fesetround(FE_TONEAREST);
  if (!is_whole) return step.set_result(0, apart.of, undefined, origin);
  step.tag_result(0, undefined, origin);
}

[[gnu::cold]] inline void note_first_run(const Step& step, FirstRun& first) {
  first.has_run = true;
  const Operation& operation = operations[step.op->operation];
  if (operation.compute && step.op->guard == NO_GUARD && !(step.op->flags & ROUNDING)) {
    first.shortcut = operation.compute;
    first.result = step.operands[0];
    first.flow = int32_t(operation.flow);
    for (int index = 0; index < 4; ++index)
      first.sources[index] = step.operands[1 + std::min(index, step.op->sources - 1)];
  }
  for (int index = 0; index < std::min(step.op->sources, 2); ++index) {
    const u64* values = step.source(index);
    first.values[index] = values[step.first_lane()];
    first.is_uniform[index] = true;
    for_lanes(step.mask, [&](int lane) { first.is_uniform[index] &= values[lane] == first.values[index]; });
  }
}

// Runs plain arithmetic on a whole warp for as long as there is any, and returns where that ends.
[[gnu::noinline]] inline int32_t take_shortcuts(const Step& step, int32_t pc) {
  const Request& request = step.launch.request;
  Lanes* const registers = step.registers;
  Tag* const tags = step.tags;
  const Instruction* op = request.code + pc;
  const FirstRun* next = request.first_runs + pc;
  for (; next->shortcut; ++next, ++op) {
    const int32_t* at = next->sources;
    auto bits = [&](int index) { return std::bit_cast<u64>(tags[at[index]]); };
    Tag tag{0, NO_ORIGIN};
    if (bits(0) | bits(1) | bits(2) | bits(3)) {
      const Tag given[] = {tags[at[0]], tags[at[1]], tags[at[2]], tags[at[3]]};
      if (given[0].undefined | given[1].undefined | given[2].undefined | given[3].undefined) break;
      tag.origin = origin_of(Flow(next->flow), given, op->sources);
    }
    tags[next->result] = tag;
    next->shortcut(*op, registers[next->result].of, registers[at[0]].of, registers[at[1]].of,
                   registers[at[2]].of, registers[at[3]].of);
  }
  step.launch.work += (op - request.code - pc) * WORK_OF_AN_INSTRUCTION;
  return op - request.code;
}

// The lanes that must come to a collective operation, and have not.
inline Mask missing_lanes(const Step& step) {
  const u64* named = step.source(step.op->sources - 1);
  if (step.mask == step.warp.live) return 0;
  Mask wanted = 0;
  for_lanes(step.mask, [&](int lane) { wanted |= named[lane]; });
  return wanted & step.warp.live & ~step.mask;
}

inline void check_limits(Launch& launch) {
  if (launch.work > launch.request.work_left || launch.request.check_signals()) throw Abort{};
}

class WarpRunner {
 public:
  WarpRunner(Launch& launch, Block& block, Warp& warp) : step_(launch, block, warp), warp_(warp) {}

  void run() {
    for (Path& path : warp_.paths) path.state = Path::READY;
    while (warp_.barrier < 0 && !warp_.paths.empty() && (run_next_path() || resolve_waits())) {
    }
  }

 private:
  Step step_;
  Warp& warp_;

  // Takes all paths that are at this instruction out of the list.
  Mask take(int32_t pc) {
    Mask mask = 0;
    std::erase_if(warp_.paths, [&](const Path& path) { return path.pc == pc && (mask |= path.mask); });
    return mask;
  }

  int32_t earliest_ready() const {
    int32_t pc = INT32_MAX;
    for (const Path& path : warp_.paths) pc = path.state == Path::READY ? std::min(pc, path.pc) : pc;
    return pc;
  }

  void add(int32_t pc, Mask mask, Path::State state = Path::READY) {
    if (mask) warp_.paths.push_back({pc, mask, state});
  }

  bool run_next_path() {
    int32_t pc = earliest_ready();
    if (pc == INT32_MAX) return false;
    const Mask mask = take(pc);
    const int32_t others = earliest_ready();
    Launch& launch = step_.launch;
    for (; pc < others; ++pc) {
      if (mask == warp_.live) pc = take_shortcuts(step_, pc);
      step_.move_to(pc, mask);
      const Instruction& op = *step_.op;
      launch.work += WORK_OF_AN_INSTRUCTION;
      step_.undefined_guard = 0;
      if (op.guard != NO_GUARD) {
        step_.mask &= true_lanes(step_.values(op.guard)) ^ (op.flags & NEGATED_GUARD ? ~Mask(0) : 0);
        step_.undefined_guard = step_.tags[op.guard].undefined;
        if (!step_.mask) continue;
      }
      FirstRun& first = launch.request.first_runs[pc];
      if (!first.has_run) note_first_run(step_, first);
      const Operation& operation = operations[op.operation];
      if (operation.kind == Kind::COMPUTE) {
        compute(step_, operation);
      } else if (operation.kind == Kind::EFFECT) {
        operation.act(step_);
      } else if (operation.kind == Kind::COLLECTIVE && !missing_lanes(step_)) {
        exchange(operation);
      } else if (operation.kind == Kind::BRANCH && step_.mask == mask && !(op.immediate <= pc && yields())) {
        pc = op.immediate - 1;
      } else {
        add(pc + 1, mask & ~step_.mask);
        leave_the_line(operation);
        return true;
      }
    }
    add(pc, mask);
    return true;
  }

  void exchange(const Operation& operation) {
    if (operation.act) operation.act(step_);
    // Several groups, such as the halves of a warp, may come to one instruction at once.
    const u64* named = step_.source(step_.op->sources - 1);
    for (Mask left = step_.mask; left;) {
      const Mask group = (named[__builtin_ctz(left)] & step_.mask) | (left & -left);
      races::order_lanes(step_.launch, warp_, group);
      left &= ~group;
    }
  }

  // At the end of a loop. One that polls memory may be waiting for another thread, which must get a turn.
  bool yields() {
    Launch& launch = step_.launch;
    if (launch.work >= next_check_) {
      check_limits(launch);
      next_check_ = launch.work + WORK_BETWEEN_CHECKS;
    }
    warp_.polls += std::exchange(warp_.has_polled, false);
    return warp_.polls >= POLLS_IN_A_TURN;
  }
  i64 next_check_ = step_.launch.work + WORK_BETWEEN_CHECKS;

  void leave_the_line(const Operation& operation) {
    const int32_t pc = step_.pc;
    if (operation.kind == Kind::BRANCH) {
      const bool has_yielded = step_.op->immediate <= pc && yields();
      if (has_yielded) warp_.polls = 0;
      add(step_.op->immediate, step_.mask, has_yielded ? Path::YIELDED : Path::READY);
    } else if (operation.kind == Kind::EXIT) {
      warp_.live &= ~step_.mask;
      if (Mask storers = warp_.last_storers & step_.mask; storers && warp_.last_store >= 0)
        step_.block.exited_storer = {warp_.last_store, step_.block.number,
                                     warp_.number * LANES + __builtin_ctz(storers), WRITES};
      wake_waiting();
    } else if (std::any_of(warp_.paths.begin(), warp_.paths.end(),
                           [&](const Path& each) { return each.pc == pc; })) {
      add(pc, step_.mask);  // They join those that are waiting here.
    } else if (missing_lanes(step_)) {
      add(pc, step_.mask, Path::WAITING);
    } else {
      add(pc + 1, step_.mask);
      barriers::arrive(step_);
    }
  }

  void wake_waiting() {
    for (Path& path : warp_.paths) path.state = path.state == Path::WAITING ? Path::READY : path.state;
  }

  // Every lane is waiting for others, which are waiting at another instruction.
  bool resolve_waits() {
    auto& paths = warp_.paths;
    if (std::any_of(paths.begin(), paths.end(), [](const Path& path) { return path.state == Path::YIELDED; }))
      return false;
    std::sort(paths.begin(), paths.end(), [](const Path& a, const Path& b) { return a.pc < b.pc; });
    // A path that can go on with the others that are at the same kind of instruction, or else the first.
    for (size_t index = 0; index <= paths.size(); ++index) {
      const Path path = paths[index % paths.size()];
      step_.move_to(path.pc, path.mask);
      const Mask missing = missing_lanes(step_);
      Mask alike = 0;
      for (const Path& other : paths)
        alike |= step_.launch.request.code[other.pc].operation == step_.op->operation ? other.mask : 0;
      if (missing & ~alike && index < paths.size()) continue;
      go_on_apart(missing, !(missing & ~alike));
      break;
    }
    return true;
  }

  void go_on_apart(Mask missing, bool are_alike) {
    const Operation& operation = operations[step_.op->operation];
    const Mask own = step_.mask;
    const Path other = *std::find_if(warp_.paths.begin(), warp_.paths.end(),
                                     [&](const Path& each) { return each.mask & missing; });
    const Party absent{other.pc, step_.block.number, warp_.number * LANES + __builtin_ctz(other.mask), READS};
    if (are_alike && (operation.act || step_.op->results))
      step_.launch.report({SHUFFLES_APART, step_.party(step_.first_lane()), absent, 0, 0, 0});
    if (!are_alike || step_.op->flags & ALIGNED)
      step_.launch.report({DIVERGENT, step_.party(step_.first_lane()), absent, 0, 0, 0});
    for (Path& path : warp_.paths) {
      if (!(path.mask & (are_alike ? own | missing : own))) continue;
      step_.mask |= path.mask;
      ++path.pc;
    }
    wake_waiting();
    if (operation.kind == Kind::BARRIER) return barriers::arrive(step_);
    exchange(operation);
  }
};

}  // namespace ptx
