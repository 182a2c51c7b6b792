// Floats in registers, and the formats that are narrower than float32.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "program.h"

namespace ptx {

// Reads and writes registers as floats. The card gives one NaN for every float32 operation.
template <class F>
struct Float;

template <>
struct Float<float> {
  u32 smallest;  // Exponents below this are flushed to zero.

  explicit Float(int flags = 0) : smallest(flags & FLUSHES ? 0x00800000 : 0) {}
  u32 flushed(u32 bits) const { return (bits & 0x7F800000) < smallest ? bits & 0x80000000 : bits; }
  float read(u64 bits) const { return std::bit_cast<float>(flushed(bits)); }
  u64 write(float value) const { return value != value ? 0x7FFFFFFF : flushed(std::bit_cast<u32>(value)); }
};

template <>
struct Float<double> {
  explicit Float(int = 0) {}
  double read(u64 bits) const { return std::bit_cast<double>(bits); }
  u64 write(double value) const { return std::bit_cast<u64>(value); }
};

// float16, bfloat16, tf32 or an fp8 format.
struct Narrow {
  int exponent_bits, mantissa_bits, bias;
  u32 sign, largest;  // As bits. What lies above the largest finite value is infinite or a NaN.
  bool has_infinity;

  explicit Narrow(int format)
      : exponent_bits(format >> 8),
        mantissa_bits(format & 255),
        bias((1 << (exponent_bits - 1)) - 1),
        sign(1u << (exponent_bits + mantissa_bits)),
        has_infinity(exponent_bits > 4) {
    largest = has_infinity ? sign - (1u << mantissa_bits) - 1 : sign - 2;
  }

  static double power_of_two(i64 exponent) { return std::bit_cast<double>(u64(exponent + 1023) << 52); }

  double widened(u64 bits) const {
    const int32_t size = bits & (sign - 1);
    const int32_t exponent = std::max(size >> mantissa_bits, 1);
    const int32_t digits = size - ((exponent - 1) << mantissa_bits);
    double value = digits * power_of_two(exponent - bias - mantissa_bits);
    if (u32(size) > largest) value = has_infinity && u32(size) == largest + 1 ? INFINITY : NAN;
    return bits & sign ? -value : value;
  }

  // It rounds in the processor's current mode, which `flags` must name too.
  u64 narrowed(double value, int flags) const {
    const u64 bits = std::bit_cast<u64>(value);
    const bool is_negative = bits >> 63;
    const i64 exponent = std::clamp<i64>(i64(bits >> 52 & 0x7FF) - 1023, 1 - bias, bias + 2);
    const double digits = std::fabs(std::nearbyint(value * power_of_two(mantissa_bits - exponent)));
    u32 size = (u32(exponent + bias - 1) << mantissa_bits) + int32_t(digits < 1e6 ? digits : 1e6);
    const int rounding = flags & ROUNDING;
    const bool goes_to_infinity = !rounding || rounding == (is_negative ? 2 : 3) || std::isinf(value);
    if (size > largest) size = largest + (goes_to_infinity && !(flags & SATURATES));
    return value != value ? sign - 1 : size | (is_negative ? sign : 0);
  }
};

}  // namespace ptx
