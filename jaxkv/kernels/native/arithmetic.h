// The operations of JAX that C++ has no operator for, with XLA's treatment of NaN and zero.
#pragma once

#include "lanes.h"

namespace jaxkv::lax {

// The compiler makes one vector instruction of each, where there is one.
#define JAXKV_BY_LANE(name, function)                                                    \
  inline JAXKV_INLINE F32 name(F32 x) {                                                  \
    F32 result = {};                                                                     \
    _Pragma("GCC unroll 8") for (int i = 0; i < kLanes; ++i) result[i] = function(x[i]); \
    return result;                                                                       \
  }
JAXKV_BY_LANE(sqrt, __builtin_sqrtf)
JAXKV_BY_LANE(floor, __builtin_floorf)
JAXKV_BY_LANE(ceil, __builtin_ceilf)
JAXKV_BY_LANE(round, __builtin_rintf)

constexpr uint32_t kSign = 0x80000000;

inline JAXKV_INLINE F32 abs(F32 x) { return F32(U32(x) & ~kSign); }
inline JAXKV_INLINE I32 is_finite(F32 x) { return abs(x) < __builtin_inff(); }

inline JAXKV_INLINE F32 sign(F32 x) {
  return (x > 0) | (x < 0) ? F32((U32(x) & kSign) | U32(splat(1))) : x;
}

template <class Vector>
inline JAXKV_INLINE Vector max(Vector x, Vector y) {
  return (x > y) | (x != x) ? x : y;
}

template <class Vector>
inline JAXKV_INLINE Vector min(Vector x, Vector y) {
  return (x < y) | (x != x) ? x : y;
}

inline JAXKV_INLINE F32 nextafter(F32 x, F32 to) {
  const U32 grown = U32(x) + 1, shrunk = U32(x) - 1, least = (U32(to) & kSign) | 1;
  const F32 next = F32(x == 0 ? least : (x < to) == (x > 0) ? grown : shrunk);
  return (x != x) | (to != to) ? x + to : x == to ? to : next;
}

inline JAXKV_INLINE U32 shift_left(U32 x, U32 by) { return by < 32 ? x << (by & 31) : U32{}; }
inline JAXKV_INLINE U32 shift_right(U32 x, U32 by) { return by < 32 ? x >> (by & 31) : U32{}; }
inline JAXKV_INLINE I32 shift_right(I32 x, U32 by) { return x >> I32(min(by, splat_bits(31))); }

// The nearest value of a narrow type.
template <class T>
inline JAXKV_INLINE F32 narrowed(F32 x) {
  return decode(encode(x, T{}), T{});
}

}  // namespace jaxkv::lax
