// Operations in which the lanes of a warp exchange values, and those that ask where a thread is.
#pragma once

#include <cmath>

#include "floats.h"
#include "operations.h"
#include "state.h"

namespace ptx::collectives {

// The lanes that take part along with this one.
inline Mask members(const Step& step, int lane) {
  return step.source(step.op->sources - 1)[lane] & step.mask;
}

// The sources are the value, the lane or distance, and the segments. A lane that is not there gives zero.
inline void shuffle(Step& step) {
  enum { UP, DOWN, BUTTERFLY, INDEX };
  const u64 *values = step.source(0), *offsets = step.source(1), *segments = step.source(2);
  const int mode = step.op->variant;
  int32_t others[LANES];
  u64 found[LANES], is_in_range[LANES];
  for (int lane = 0; lane < LANES; ++lane) {
    const int offset = offsets[lane] & 31, segment = segments[lane] >> 8 & 31;
    const int limit = (lane & segment) | (segments[lane] & 31 & ~segment);
    const int moved = mode == UP ? lane - offset : mode == DOWN ? lane + offset : lane ^ offset;
    const int other = mode == INDEX ? (lane & segment) | (offset & ~segment) : moved;
    const bool is_inside = mode == UP ? other >= limit : other <= limit;
    is_in_range[lane] = is_inside;
    others[lane] = is_inside ? other : lane;
  }
  for (int lane = 0; lane < LANES; ++lane) found[lane] = values[others[lane]];
  const Mask given = step.source_tag(0).undefined & step.mask;
  Mask undefined = 0;
  for (int lane = 0; lane < LANES && (given || ~step.mask); ++lane) {
    found[lane] = step.mask >> others[lane] & 1 ? found[lane] : 0;
    undefined |= (given >> others[lane] & 1) << lane;
  }
  step.set_result(0, found, undefined);
  if (step.op->results > 1) step.set_result(1, is_in_range);
}

// The members whose first source is true, and then all members.
inline void ballot(Step& step) {
  const Mask votes = true_lanes(step.source(0));
  u64 found[LANES], present[LANES];
  for (int lane = 0; lane < LANES; ++lane) {
    present[lane] = members(step, lane);
    found[lane] = votes & present[lane];
  }
  step.set_result(0, found);
  step.set_result(1, present);
}

// `fold(so_far, lane, other)` takes in each member in turn.
template <class Fold>
void fold_members(Step& step, u64 start, Fold fold) {
  u64 found[LANES] = {};
  Mask undefined = 0;
  for_lanes(step.mask, [&](int lane) {
    found[lane] = start;
    for_lanes(members(step, lane), [&](int other) { found[lane] = fold(found[lane], lane, other); });
    undefined |= u32((step.source_tag(0).undefined & members(step, lane)) != 0) << lane;
  });
  step.set_result(0, found, undefined);
}

inline void match(Step& step) {
  const Integer t(step.op->type);
  const u64* values = step.source(0);
  fold_members(step, 0, [&](u64 alike, int lane, int other) {
    return alike | u64(t(values[lane]) == t(values[other])) << other;
  });
}

inline void reduce(Step& step) {
  enum { ADD, MIN, MAX, AND, OR, XOR };
  const Integer t(step.op->type);
  const u64* values = step.source(0);
  const int kind = step.op->variant;
  const u64 start = kind == MIN ? t.mask ^ t.sign : kind == MAX ? t.sign : kind == AND ? t.mask : 0;
  fold_members(step, start, [&](u64 a, int, int other) {
    const u64 b = values[other];
    if (kind == MIN || kind == MAX) return (t.rank(a) < t.rank(b)) == (kind == MIN) ? a : b;
    return kind == ADD ? a + b : kind == AND ? a & b : kind == OR ? a | b : a ^ b;
  });
}

// D = A B + C, in float64. The variant has the sizes m, n and k in a byte each. The sources come in pairs:
// each lane's place among the elements of A, B and C, laid out by rows one after another, and its value
// there.
inline void multiply_matrices(Step& step) {
  const int m = step.op->variant >> 16, n = step.op->variant >> 8 & 255, k = step.op->variant & 255;
  constexpr int MOST = 2048;
  double elements[MOST];
  bool is_undefined[MOST] = {};
  bool has_undefined = false;
  const int pairs = step.op->sources / 2;
  for (int pair = 0; pair < pairs; ++pair) {
    const u64 *places = step.source(2 * pair), *values = step.source(2 * pair + 1);
    for (int lane = 0; lane < LANES; ++lane) elements[places[lane]] = std::bit_cast<double>(values[lane]);
    for_lanes(step.source_tag(2 * pair + 1).undefined,
              [&](int lane) { has_undefined = is_undefined[places[lane]] = true; });
  }
  const int b = m * k, c = b + k * n;
  for (int row = 0; row < m; ++row) {
    double* __restrict sums = elements + c + row * n;
    for (int inner = 0; inner < k; ++inner) {
      const double factor = elements[row * k + inner];
      const double* __restrict others = elements + b + inner * n;
      for (int column = 0; column < n; ++column)
        sums[column] = std::fma(factor, others[column], sums[column]);
      for (int column = 0; column < n && has_undefined; ++column)
        is_undefined[c + row * n + column] |=
            is_undefined[row * k + inner] | is_undefined[b + inner * n + column];
    }
  }
  for (int index = 0; index < step.op->results; ++index) {
    const u64* places = step.source(2 * (pairs - step.op->results + index));
    u64 found[LANES];
    Mask undefined = 0;
    for (int lane = 0; lane < LANES; ++lane) {
      found[lane] = std::bit_cast<u64>(elements[places[lane]]);
      undefined |= u32(is_undefined[places[lane]]) << lane;
    }
    step.set_result(index, found, undefined);
  }
  step.launch.work += m * n * k;
}

// As `SPECIAL_REGISTERS` in builder.py.
inline void read_special(Step& step) {
  const Request& request = step.launch.request;
  const int which = step.op->variant, axis = which % 3;
  if (which < 3) return step.set_result(0, step.launch.thread_indices[step.warp.number][axis].of);
  const i64 *grid = request.grid, number = step.block.number;
  u64 value = step.launch.work;  // A clock.
  if (which < 6) {
    value = (axis == 0 ? number : axis == 1 ? number / grid[0] : number / grid[0] / grid[1]) % grid[axis];
  } else if (which < 12) {
    value = (which < 9 ? request.block : grid)[axis];
  } else if (which < 15) {
    value = which == 12 ? step.warp.number : which == 13 ? step.mask : request.shared_sizes[0];
  }
  Lanes all;
  std::fill_n(all.of, LANES, value);
  step.set_result(0, all.of);
}

// A trap, a failed assertion, or an instruction that cannot be executed. Python knows which.
inline void stop(Step& step) {
  const int lane = step.first_lane();
  step.launch.report({STOPPED, step.party(lane), {-1, 0, 0, 0}, 0, step.source(0)[lane], 0});
}

inline void define_all() {
  define("shuffle", Kind::COLLECTIVE, shuffle);
  define("ballot", Kind::COLLECTIVE, ballot);
  define("match", Kind::COLLECTIVE, match);
  define("reduce", Kind::COLLECTIVE, reduce);
  define("multiply_matrices", Kind::COLLECTIVE, multiply_matrices);
  define("sync_warp", Kind::COLLECTIVE);
  define("special", Kind::EFFECT, read_special);
  define("stop", Kind::EFFECT, stop);
}

}  // namespace ptx::collectives
