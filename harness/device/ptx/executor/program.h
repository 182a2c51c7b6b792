// A lowered kernel and a launch of it, as Python hands them over. binding.py mirrors these structures.
#pragma once

#include <cstdint>
#include <cstdlib>

namespace ptx {

using u8 = uint8_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

constexpr int LANES = 32;
using Mask = u32;  // One bit for each lane of a warp.

// A register, for all threads of a warp. Narrow integers are extended to 64 bits, and floats are their bits.
struct Lanes {
  u64 of[LANES];
};

enum Flag : int32_t {
  ROUNDING = 3,  // To nearest, toward zero, down, up.
  FLUSHES = 4,
  NEGATED_GUARD = 8,
  ACQUIRES = 16,
  RELEASES = 32,
  VOLATILE = 64,
  ALIGNED = 128,
  SATURATES = 256,
};

// A generic address has its space in the top byte.
enum Space : int32_t { GLOBAL, SHARED, LOCAL, PARAMETERS };
constexpr int SPACE_SHIFT = 56;
// Each shared variable has a range of addresses to itself, so that no access strays into its neighbour.
constexpr int SHARED_SHIFT = 20;

constexpr int32_t NO_GUARD = INT32_MAX;

struct Instruction {
  i64 immediate;
  int32_t operation;
  int32_t flags;
  int32_t guard;
  int32_t first;  // In the list of operands: the results, then the sources. A negative operand is a constant.
  int32_t results;
  int32_t sources;
  int32_t type;         // Of the sources, in bits. It is negative for a signed integer.
  int32_t result_type;  // Likewise.
  int32_t space;
  int32_t variant;
};

enum Problem : i64 {
  STRAY_READ,
  STRAY_WRITE,
  UNINITIALISED,
  RACE,
  SKIPPED_BARRIER,
  DIVERGENT,
  // These end the launch.
  MISALIGNED,
  STOPPED,
  NEVER_ENDS,
  SHUFFLES_APART,
};

enum Touch : u32 { READS, WRITES, ACCUMULATES, UPDATES };

struct Party {
  i64 instruction, block, thread, touch;
};

struct Finding {
  i64 problem;
  Party party, other;
  u64 start, offset, size;  // The region's address, the place in it, and its size.
};

using Source = const u64*;
using Compute = void (*)(const Instruction&, u64* result, Source, Source, Source, Source);

// The first two sources of an instruction, as it first ran, and a quicker way to run it again.
struct FirstRun {
  u64 has_run;
  u64 values[2];
  u64 is_uniform[2];
  Compute shortcut;  // Null unless it is plain arithmetic, with no guard.
  int32_t result, sources[4], flow;
};

struct Moved {
  u64 start, size, loaded, stored, accumulated, itemsize;
};

struct Printed {
  u64 format;
  u8 arguments[256];
};

template <class Item>
struct Output {
  Item* items;
  i64 room, count;

  Item* next() { return count < room ? &items[count++] : nullptr; }
};

struct Request {
  const Instruction* code;
  const int32_t* operands;
  const Lanes* constants;
  const u64* shared_sizes;
  char* parameters;
  FirstRun* first_runs;
  bool (*find_block)(u64 address, u64* start, u64* size, bool* may_hold_poison);
  int (*check_signals)();
  i64 constant_count, register_count, shared_count, parameter_bytes, local_bytes;
  i64 grid[3], block[3];
  i64 resident_blocks, runs_corners_only, counts_bytes;
  double work_left;
  Output<Finding> findings;
  Output<Moved> moved;
  Output<Printed> printed;
};

// Reads the low bits of a register as an integer of some type.
struct Integer {
  int bits;
  u64 mask, sign;

  explicit Integer(int type)
      : bits(std::abs(type)), mask(~u64(0) >> (64 - bits)), sign(type < 0 ? u64(1) << (bits - 1) : 0) {}
  u64 operator()(u64 value) const { return ((value & mask) ^ sign) - sign; }
  // A number that compares, as a signed one, the way the value does.
  i64 rank(u64 value) const { return (*this)(value) ^ (sign ? 0 : u64(1) << 63); }
};

template <class Visit>
inline void for_lanes(Mask mask, Visit visit) {
  for (; mask; mask &= mask - 1) visit(__builtin_ctz(mask));
}

inline Mask true_lanes(const u64* predicate) {
  u64 found = 0;
#pragma GCC unroll 1  // Unrolled, it would not become vector instructions.
  for (u64 lane = 0; lane < LANES; ++lane) found |= (predicate[lane] & 1) << lane;
  return found;
}

}  // namespace ptx
