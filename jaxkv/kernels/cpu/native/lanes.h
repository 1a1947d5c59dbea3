// Rows of a known width as vectors of float32, whatever type they are stored in.
//
// The including file defines `kWidth`. A row is a few chunks of `kLanes` numbers. If they do not
// divide it, the last chunk overlaps the one before, so nothing outside a row is ever touched.
#pragma once

#include "kernel.h"

namespace jaxkv {

#ifdef __AVX2__
constexpr int kMostLanes = 8;
#else
constexpr int kMostLanes = 4;
#endif
// Sums over a row keep to these lanes, so that AVX-512 changes no bit.
constexpr int kSumLanes = kWidth >= kMostLanes ? kMostLanes : kWidth >= 4 ? 4 : kWidth >= 2 ? 2 : 1;
#ifdef __AVX512BW__
constexpr int kLanes = kWidth >= 32 ? 16 : kSumLanes;  // Shorter rows gain nothing.
#else
constexpr int kLanes = kSumLanes;
#endif
constexpr int kChunks = (kWidth + kLanes - 1) / kLanes;
constexpr int kOverlap = kChunks * kLanes - kWidth;
constexpr int kCacheLine = 64;

typedef float F32 __attribute__((vector_size(4 * kLanes)));
typedef int32_t I32 __attribute__((vector_size(4 * kLanes)));
typedef uint32_t U32 __attribute__((vector_size(4 * kLanes)));
typedef uint16_t U16 __attribute__((vector_size(2 * kLanes)));
using Mask = I32;  // Booleans, as 0 and -1.

template <class To, class From>
inline JAXKV_INLINE To bit_cast(From x) {
  return To(x);
}

template <class Integers>
inline JAXKV_INLINE F32 to_float(Integers x) {
  return __builtin_convertvector(x, F32);
}

inline JAXKV_INLINE U32 splat_bits(uint32_t bits) { return U32{} + bits; }
inline JAXKV_INLINE F32 splat(float x) { return x - F32{}; }  // A sum would lose the sign of zero.

template <class Vector>
inline JAXKV_INLINE Vector read(const void* from) {
  Vector x;
  __builtin_memcpy(&x, from, sizeof x);
  return x;
}

}  // namespace jaxkv

#include "narrow.h"

namespace jaxkv {

template <class T>
inline JAXKV_INLINE F32 decode(U16 bits, T type) {
  return from_bits(__builtin_convertvector(bits, U32), type);
}

template <class T>
inline JAXKV_INLINE U16 encode(F32 x, T type) {
  return __builtin_convertvector(to_bits(x, type), U16);
}

#if defined(__AVX2__) && defined(__F16C__)  // The header of the intrinsics is slow to compile.
constexpr int kConverted = kLanes > 8 ? kLanes : 8;
typedef uint16_t Halves __attribute__((vector_size(2 * kConverted)));
typedef float Floats __attribute__((vector_size(4 * kConverted)));

inline JAXKV_INLINE F32 decode(U16 bits, float16) {
  Halves halves = {};
  Floats floats;
  __builtin_memcpy(&halves, &bits, sizeof bits);
  __asm__("vcvtph2ps %1, %0" : "=x"(floats) : "x"(halves));
  return read<F32>(&floats);
}

inline JAXKV_INLINE U16 encode(F32 x, float16) {
  Halves halves;
  Floats floats = {};
  __builtin_memcpy(&floats, &x, sizeof x);
  __asm__("vcvtps2ph $0, %1, %0" : "=x"(halves) : "x"(floats));
  return read<U16>(&halves);
}
#endif

constexpr int start_of(int chunk) {
  return kOverlap && chunk == kChunks - 1 ? kWidth - kLanes : chunk * kLanes;
}

template <class T>
inline JAXKV_INLINE F32 load(const T* row, int chunk) {
  if constexpr (sizeof(T) == 4)
    return read<F32>(row + start_of(chunk));
  else
    return decode(read<U16>(row + start_of(chunk)), T{});
}

template <class T>
inline JAXKV_INLINE void store(T* row, int chunk, F32 x) {
  if constexpr (sizeof(T) == 4) {
    __builtin_memcpy(row + start_of(chunk), &x, sizeof x);
  } else {
    const U16 bits = encode(x, T{});
    __builtin_memcpy(row + start_of(chunk), &bits, sizeof bits);
  }
}

// For arrays with one number a row, which a kernel holds in every lane.
inline JAXKV_INLINE U32 load_one(const uint16_t* from) { return splat_bits(*from); }
inline JAXKV_INLINE U32 load_one(const uint32_t* from) { return splat_bits(*from); }
inline JAXKV_INLINE U32 load_one(const int32_t* from) { return splat_bits(*from); }
inline JAXKV_INLINE void store_one(uint32_t* to, U32 x) { *to = x[0]; }
inline JAXKV_INLINE void store_one(int32_t* to, I32 x) { *to = x[0]; }
inline JAXKV_INLINE int32_t first_lane(I32 x) { return x[0]; }

template <class T>
inline JAXKV_INLINE F32 load_one(const T* from) {
  if constexpr (sizeof(T) == 4)
    return splat(*from);
  else
    return decode(U16{} + from->bits, T{});
}

template <class T>
inline JAXKV_INLINE void store_one(T* to, F32 x) {
  if constexpr (sizeof(T) == 4)
    *to = x[0];
  else
    to->bits = encode(x, T{})[0];
}

// One chunk of each of several rows, and all the chunks of one.
template <int kCount>
struct Chunks {
  F32 of[kCount];
};

struct Row {
  F32 at[kChunks];
};

// Calls `use(chunk, make(chunk))` for each chunk. `use` may overwrite what `make` has read.
template <class Make, class Use>
inline JAXKV_INLINE void map_chunks(Make make, Use use) {
  if constexpr (kOverlap) {
    const auto last = make(kChunks - 1);
    for (int chunk = 0; chunk < kChunks - 1; ++chunk) use(chunk, make(chunk));
    use(kChunks - 1, last);
  } else {
    for (int chunk = 0; chunk < kChunks; ++chunk) use(chunk, make(chunk));
  }
}

// The sum over a row of what `make` gives for each chunk, in every lane.
template <class Make>
inline JAXKV_INLINE F32 sum_columns(Make make) {
  typedef float Sums __attribute__((vector_size(4 * kSumLanes)));
  typedef int32_t Places __attribute__((vector_size(4 * kSumLanes)));
  constexpr int kParts = (kWidth + kSumLanes - 1) / kSumLanes;
  const auto part_from = [&](int column) JAXKV_INLINE {
    const int chunk = column + kSumLanes == kWidth ? kChunks - 1 : column / kLanes;
    const F32 whole = make(chunk);
    return read<Sums>(reinterpret_cast<const float*>(&whole) + column - start_of(chunk));
  };
  Places lane = {};
  for (int i = 0; i < kSumLanes; ++i) lane[i] = i;
  Sums sums = lane >= kParts * kSumLanes - kWidth ? part_from(kWidth - kSumLanes) : Sums{};
#pragma GCC unroll 32
  for (int index = 0; index < kParts - 1; ++index) sums += part_from(index * kSumLanes);
#pragma GCC unroll 3
  for (int distance = kSumLanes / 2; distance; distance /= 2) {
    Sums others = {};
#pragma GCC unroll 8
    for (int i = 0; i < kSumLanes; ++i) others[i] = sums[i ^ distance];
    sums += others;
  }
  return splat(sums[0]);
}

// Asks for a row long before it is used, so that many cache misses overlap.
template <int kCount = kWidth, class T>
inline JAXKV_INLINE void prefetch(const T* row) {
  constexpr int kMost = 1024;  // The processor follows a longer row by itself.
  constexpr int kBytes = kCount * sizeof(T) < kMost ? kCount * sizeof(T) : kMost;
  const char* bytes = reinterpret_cast<const char*>(row);
#pragma GCC unroll 16
  for (int at = 0; at < kBytes; at += kCacheLine) __builtin_prefetch(bytes + at);
  if (kBytes % kCacheLine && kCacheLine % kBytes) __builtin_prefetch(bytes + kBytes - 1);
}

// How many rows ahead to prefetch, if each takes this much memory.
constexpr int rows_ahead(int64_t bytes) {
  const int64_t rows = 8192 / (bytes + kCacheLine);
  return rows < 3 ? 3 : static_cast<int>(rows);
}

namespace lax {

// The compiler makes one vector instruction of each, where there is one.
#define JAXKV_BY_LANE(name, function)                                                     \
  inline JAXKV_INLINE F32 name(F32 x) {                                                   \
    F32 result = {};                                                                      \
    _Pragma("GCC unroll 16") for (int i = 0; i < kLanes; ++i) result[i] = function(x[i]); \
    return result;                                                                        \
  }
JAXKV_BY_LANE(sqrt, __builtin_sqrtf)
JAXKV_BY_LANE(floor, __builtin_floorf)
JAXKV_BY_LANE(ceil, __builtin_ceilf)
JAXKV_BY_LANE(round, __builtin_rintf)

}  // namespace lax
}  // namespace jaxkv

#include "arithmetic.h"
