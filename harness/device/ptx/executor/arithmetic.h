// Operations on each lane by itself. Python builds the rest of PTX's arithmetic out of these.
//
// Every loop is over all 32 lanes and has no state, so that the compiler turns it into vector instructions.
#pragma once

#include <numbers>
#include <string>

#include "floats.h"
#include "operations.h"

namespace ptx::arithmetic {

template <class Function>
inline void each_lane(u64* out, Source a, Source b, Source c, Source d, Function function) {
#pragma GCC ivdep
  for (int lane = 0; lane < LANES; ++lane) out[lane] = function(a[lane], b[lane], c[lane], d[lane]);
}

// `EXPRESSION` has the registers `a` to `d`, the sources' type `t`, and the instruction's `variant`.
#define INTEGER(NAME, FLOW, EXPRESSION)                                                    \
  define(NAME, FLOW, [](const Instruction& op, u64* out, auto... in) {                     \
    const Integer t(op.type), result(op.result_type);                                      \
    [[maybe_unused]] const u64 variant = op.variant;                                       \
    each_lane(out, in..., [=](u64 a, u64 b, u64 c, u64 d) { return result(EXPRESSION); }); \
  })

// `EXPRESSION` has the floats `a` to `c`.
#define FLOATING(NAME, EXPRESSION)                                                   \
  define(NAME + suffix, Flow::ANY, [](const Instruction& op, u64* out, auto... in) { \
    const Float<F> t(op.flags);                                                      \
    each_lane(out, in..., [=](u64 x, u64 y, u64 z, u64) {                            \
      [[maybe_unused]] const F a = t.read(x), b = t.read(y), c = t.read(z);          \
      return t.write(EXPRESSION);                                                    \
    });                                                                              \
  })

// A comparison's variant has a bit for each outcome that makes it true.
template <class T>
inline u64 outcome(T a, T b) {
  return a < b ? 1 : a == b ? 2 : a > b ? 4 : 8;
}

inline u64 low_bits(u64 count) { return count >= 64 ? ~u64(0) : (u64(1) << count) - 1; }

inline u64 high_product(Integer t, u64 a, u64 b) {
  return t.sign ? __int128(i64(t(a))) * i64(t(b)) >> t.bits : (unsigned __int128)(t(a)) * t(b) >> t.bits;
}

inline u64 quotient(Integer t, u64 a, u64 b) {
  if (!t(b)) return ~u64(0);
  if (!t.sign) return t(a) / t(b);
  return t(b) == ~u64(0) ? -a : i64(t(a)) / i64(t(b));
}

inline u64 shifted_right(Integer t, u64 a, u32 count) {
  const u64 fill = t.sign ? -(t(a) >> 63) : 0;
  return count >= 64 ? fill : ((t(a) ^ fill) >> count) ^ fill;
}

inline u64 field(Integer t, u64 a, u8 start, u8 length) {
  if (!length) return 0;
  const u64 bits = shifted_right(t, a, start) & low_bits(length);
  return t.sign && length < 64 && bits >> (length - 1) ? bits | ~low_bits(length) : bits;
}

inline u64 with_field(u64 bits, u64 into, u8 start, u8 length) {
  if (start >= 64) return into;
  const u64 place = low_bits(length) << start;
  return (into & ~place) | (bits << start & place);
}

inline u64 reversed(Integer t, u64 a) {
  u64 result = 0;
  for (int bit = 0; bit < t.bits; ++bit) result = result << 1 | (a >> bit & 1);
  return result;
}

inline u64 permuted(u64 a, u64 b, u64 selectors) {
  const u64 bytes = b << 32 | u32(a);
  u64 result = 0;
  for (int place = 0; place < 4; ++place, selectors >>= 4) {
    const u64 byte = bytes >> 8 * (selectors & 7) & 255;
    result |= (selectors & 8 ? (byte >> 7) * 255 : byte) << 8 * place;
  }
  return result;
}

inline u64 looked_up(u64 table, u64 a, u64 b, u64 c) {
  u64 result = 0;
  for (int row = 0; row < 8; ++row)
    result |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

inline void define_integers() {
  INTEGER("move", Flow::SUM, t(a));
  INTEGER("add", Flow::SUM, t(a) + t(b));
  INTEGER("sub", Flow::DIFFERENCE, t(a) - t(b));
  INTEGER("mul", Flow::ANY, t(a) * t(b));
  INTEGER("mad", Flow::PRODUCT_AND_SUM, t(a) * t(b) + c);
  INTEGER("mul.hi", Flow::ANY, high_product(t, a, b));
  INTEGER("div", Flow::ANY, quotient(t, a, b));
  INTEGER("rem", Flow::ANY, t(b) ? a - quotient(t, a, b) * t(b) : ~u64(0));
  INTEGER("min", Flow::ANY, t.rank(a) < t.rank(b) ? t(a) : t(b));
  INTEGER("max", Flow::ANY, t.rank(a) > t.rank(b) ? t(a) : t(b));
  INTEGER("abs", Flow::ANY, i64(t(a)) < 0 ? -t(a) : t(a));
  INTEGER("and", Flow::BITS, (a & b));
  INTEGER("or", Flow::BITS, a | b);
  INTEGER("xor", Flow::ANY, a ^ b);
  INTEGER("shl", Flow::ANY, u32(b) >= 64 ? 0 : a << (b & 63));
  INTEGER("shr", Flow::ANY, shifted_right(t, a, b));
  INTEGER("popc", Flow::ANY, std::popcount(a & t.mask));
  INTEGER("clz", Flow::ANY, t.bits - std::bit_width(a & t.mask));
  INTEGER("brev", Flow::ANY, reversed(t, a));
  INTEGER("bfe", Flow::ANY, field(t, a, b, c));
  INTEGER("bfi", Flow::BITS, with_field(a, b, c, d));
  INTEGER("pack", Flow::BITS, t(a) | b << t.bits);
  INTEGER("prmt", Flow::BITS, permuted(a, b, c));
  INTEGER("lop3", Flow::BITS, looked_up(variant, a, b, c));
  INTEGER("compare", Flow::ANY, (outcome(t.rank(a), t.rank(b)) & variant) != 0);
  INTEGER("select", Flow::CHOICE, c & 1 ? a : b);
}

// Both ignore a NaN, and take -0 to be less than +0.
template <class F>
inline F least(F a, F b) {
  return a != a || b < a || (a == b && std::signbit(b)) ? b : a;
}
template <class F>
inline F most(F a, F b) {
  return a != a || b > a || (a == b && std::signbit(a)) ? b : a;
}

// Two to the power of it, right for float32. Unlike the library's, it becomes vector instructions.
inline double exponential(double power) {
  const double bounded = power < -200 ? -200 : power > 200 ? 200 : power;
  const double shifted = bounded + 0x1.8p52;  // Its low bits are the nearest whole number.
  const double rest = (bounded - (shifted - 0x1.8p52)) * std::numbers::ln2;
  double sum = 1;
#pragma GCC unroll 9
  for (int term = 9; term > 0; --term) sum = std::fma(sum, rest * (1.0 / term), 1);
  return sum * Narrow::power_of_two(std::bit_cast<u64>(shifted));
}

// From a whole number. `is_wide` is whether the source or the result has 64 bits.
inline u64 saturated(Integer t, double value, bool is_wide) {
  const double limit = Narrow::power_of_two(t.bits - (t.sign != 0));
  if (value != value) return is_wide ? u64(1) << (t.bits - 1) : 0;
  if (value >= limit) return t.mask ^ t.sign;
  if (!t.sign) return value > 0 ? u64(value) : 0;
  return value < -limit ? t.sign : i64(value);
}

template <class F>
void define_floats(const std::string& suffix) {
  FLOATING("move", a);
  FLOATING("add", a + b);
  FLOATING("sub", a - b);
  FLOATING("mul", a * b);
  FLOATING("div", a / b);
  FLOATING("fma", std::fma(a, b, c));
  FLOATING("neg", -a);
  FLOATING("abs", std::fabs(a));
  FLOATING("min", least(a, b));
  FLOATING("max", most(a, b));
  FLOATING("rcp", 1 / a);
  FLOATING("sqrt", std::sqrt(a));
  FLOATING("rsqrt", 1 / std::sqrt(double(a)));
  FLOATING("ex2", exponential(a));
  FLOATING("lg2", std::log2(a));
  FLOATING("sin", std::sin(a));
  FLOATING("cos", std::cos(a));
  FLOATING("tanh", std::tanh(a));
  FLOATING("round", std::nearbyint(a));
  FLOATING("saturate", a > 0 ? std::min<F>(a, 1) : 0);
  FLOATING("relu", a > 0 || a != a ? a : 0);
  define("compare" + suffix, Flow::ANY, [](const Instruction& op, u64* out, auto... in) {
    const Float<F> t(op.flags);
    const u64 wanted = op.variant;
    each_lane(out, in...,
              [=](u64 a, u64 b, u64, u64) { return (outcome(t.read(a), t.read(b)) & wanted) != 0; });
  });
  define("from_integer" + suffix, Flow::ANY, [](const Instruction& op, u64* out, auto... in) {
    const Integer t(op.type);
    each_lane(out, in...,
              [=](u64 a, u64, u64, u64) { return Float<F>().write(t.sign ? F(i64(t(a))) : F(t(a))); });
  });
  define("to_integer" + suffix, Flow::ANY, [](const Instruction& op, u64* out, auto... in) {
    const Float<F> t(op.flags);
    const Integer result(op.result_type);
    const bool is_wide = sizeof(F) == 8 || result.bits == 64;
    each_lane(out, in..., [=](u64 a, u64, u64, u64) {
      return result(saturated(result, std::nearbyint(t.read(a)), is_wide));
    });
  });
  define("from_other" + suffix, Flow::ANY, [](const Instruction& op, u64* out, auto... in) {
    const Float<F> t(op.flags);
    const Float<std::conditional_t<sizeof(F) == 8, float, double>> other(op.flags);
    each_lane(out, in..., [=](u64 a, u64, u64, u64) { return t.write(F(other.read(a))); });
  });
  define("widen" + suffix, Flow::ANY, [](const Instruction& op, u64* out, auto... in) {
    const Narrow format(op.variant);
    each_lane(out, in..., [=](u64 a, u64, u64, u64) { return Float<F>().write(F(format.widened(a))); });
  });
  define("narrow" + suffix, Flow::ANY, [](const Instruction& op, u64* out, auto... in) {
    const Float<F> t(op.flags);
    const Narrow format(op.variant);
    const int flags = op.flags;
    each_lane(out, in..., [=](u64 a, u64, u64, u64) { return format.narrowed(t.read(a), flags); });
  });
}

inline void define_all() {
  define_integers();
  define_floats<float>(".f32");
  define_floats<double>(".f64");
}

}  // namespace ptx::arithmetic
