// The operations of JAX that C++ has no operator for, with XLA's treatment of NaN and zero.
//
// The including file defines what `narrow.h` needs, and `Mask`, `encode` and `decode`. It adds
// `sqrt`, `floor`, `ceil` and `round`, for which a processor has instructions.
#pragma once

namespace jaxkv {

// The nearest value of a narrow type.
template <class T>
inline JAXKV_INLINE F32 narrowed(F32 x, T type) {
  return decode(encode(x, type), type);
}

namespace lax {

constexpr uint32_t kSign = 0x80000000, kOne = 0x3F800000, kInfinity = 0x7F800000, kNan = 0x7FC00000;

inline JAXKV_INLINE F32 abs(F32 x) { return bit_cast<F32>(bit_cast<U32>(x) & ~kSign); }
inline JAXKV_INLINE Mask is_finite(F32 x) { return abs(x) < bit_cast<F32>(splat_bits(kInfinity)); }

inline JAXKV_INLINE F32 sign(F32 x) {
  return (x > 0) | (x < 0) ? bit_cast<F32>((bit_cast<U32>(x) & kSign) | kOne) : x;
}

template <class Value>
inline JAXKV_INLINE Value max(Value x, Value y) {
  return (x > y) | (x != x) ? x : y;
}

template <class Value>
inline JAXKV_INLINE Value min(Value x, Value y) {
  return (x < y) | (x != x) ? x : y;
}

inline JAXKV_INLINE F32 nextafter(F32 x, F32 to) {
  const U32 bits = bit_cast<U32>(x), least = (bit_cast<U32>(to) & kSign) | 1;
  const F32 next = bit_cast<F32>(x == 0 ? least : (x < to) == (x > 0) ? bits + 1 : bits - 1);
  return (x != x) | (to != to) ? x + to : x == to ? to : next;
}

inline JAXKV_INLINE U32 shift_left(U32 x, U32 by) { return by < 32 ? x << (by & 31) : U32{}; }
inline JAXKV_INLINE U32 shift_right(U32 x, U32 by) { return by < 32 ? x >> (by & 31) : U32{}; }
inline JAXKV_INLINE I32 shift_right(I32 x, U32 by) { return x >> I32(min(by, splat_bits(31))); }

// The rest are within a few units in the last place of XLA's, and have the same bits everywhere.

inline JAXKV_INLINE F32 constant(float x) { return x - F32{}; }

// Whether a flag is set in each of a vector's lanes, or in a GPU's one.
template <class Flags>
inline JAXKV_INLINE bool all(Flags flags) {
  if constexpr (sizeof flags == 1) {
    return flags;
#ifdef __AVX2__
  } else if constexpr (sizeof flags == 32) {
    return __builtin_ia32_movmskps256(bit_cast<decltype(to_float(flags))>(flags)) == 0xFF;
#endif
#ifdef __AVX512DQ__
  } else if constexpr (sizeof flags == 64) {
    return __builtin_ia32_cvtd2mask512(flags) == 0xFFFF;
#endif
  } else {
    int32_t joined = -1;
    for (uint32_t i = 0; i < sizeof flags / 4; ++i) joined &= flags[i];
    return joined;
  }
}

// Coefficients start with the lowest. Terms go in pairs, which halves the chain of operations.
inline JAXKV_INLINE F32 polynomial(F32, float only) { return constant(only); }
inline JAXKV_INLINE F32 polynomial(F32 x, float first, float second) { return first + second * x; }

template <class... Floats>
inline JAXKV_INLINE F32 polynomial(F32 x, float first, float second, float third, Floats... rest) {
  return polynomial(x, first, second) + x * x * polynomial(x, third, rest...);
}

// The first part of ln 2 has few bits, so that its product with an exponent is exact.
constexpr float kLn2 = 0.693359375f, kRestOfLn2 = -2.12194440e-4f;

inline JAXKV_INLINE F32 exp(F32 x) {
  constexpr float kShifter = 0x1.8p23f;  // A sum with it has the nearest integer in its low bits.
  x = min(max(x, constant(-105)), constant(89));
  const F32 shifted = x * 1.44269504f + kShifter, n = shifted - kShifter;
  const F32 r = x - n * kLn2 - n * kRestOfLn2;
  const F32 series = polynomial(r, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f, 1 / 5040.f);
  // 2^n is applied in two halves, since it may be out of range where the result is not.
  const U32 biased = bit_cast<U32>(shifted) - bit_cast<U32>(constant(kShifter)) + 2 * 127;
  const U32 half = biased >> 1, other = biased - half;
  return (r * r * series + r + 1) * bit_cast<F32>(half << 23) * bit_cast<F32>(other << 23);
}

// The logarithm of a positive, normal number, by the series of 2 atanh(f / (2 + f)) = log(1 + f).
inline JAXKV_INLINE F32 log_of_normal(F32 x) {
  constexpr uint32_t kRootOfHalf = 0x3F3504F3;
  const U32 bits = bit_cast<U32>(x) - kRootOfHalf;
  const F32 n = to_float(bit_cast<I32>(bits) >> 23);
  const F32 f = bit_cast<F32>((bits & 0x7FFFFF) + kRootOfHalf) - 1, s = f / (2 + f), z = s * s;
  const F32 series = z * polynomial(z, 2 / 3.f, 2 / 5.f, 2 / 7.f, 2 / 9.f);
  return n * kLn2 + (f - (s * (f - series) - n * kRestOfLn2));
}

inline JAXKV_INLINE F32 log(F32 x) {
  const F32 infinity = bit_cast<F32>(splat_bits(kInfinity));
  const Mask is_tiny = x < 0x1p-126f;
  const F32 y = log_of_normal(is_tiny ? x * 0x1p23f : x);
  const F32 special = x == 0 ? -infinity : x < 0 ? bit_cast<F32>(splat_bits(kNan)) : x;
  return (x > 0) & (x < infinity) ? (is_tiny ? y - 23 * (kLn2 + kRestOfLn2) : y) : special;
}

inline JAXKV_INLINE F32 log1p(F32 x) {
  const F32 sum = 1 + x, y = log(sum);
  return sum == 1 ? x : is_finite(y) ? y + (x - (sum - 1)) / sum : y;
}

// The polynomials of Giles's "Approximating the erfinv function", which XLA uses too.
inline JAXKV_INLINE F32 erf_inv(F32 x) {
  const F32 rest = 1 - x * x, w = -log_of_normal(rest);
  const F32 central =
      polynomial(w - 2.5f, 1.50140941f, 0.246640727f, -0.00417768164f, -0.00125372503f,
                 0.00021858087f, -4.39150654e-6f, -3.5233877e-6f, 3.43273939e-7f, 2.81022636e-8f);
  const Mask is_central = (w < 5) & (rest > 0);
  if (all(is_central)) return x * central;  // As are 997 of 1000 uniform numbers.
  const F32 tail = polynomial(sqrt(w) - 3, 2.83297682f, 1.00167406f, 0.00943887047f, -0.0076224613f,
                              0.00573950773f, -0.00367342844f, 0.00134934322f, 0.000100950558f,
                              -0.000200214257f);
  const F32 special = bit_cast<F32>(rest == 0 ? splat_bits(kInfinity) : splat_bits(kNan));
  return x * (is_central ? central : rest > 0 ? tail : special);
}

}  // namespace lax
}  // namespace jaxkv
