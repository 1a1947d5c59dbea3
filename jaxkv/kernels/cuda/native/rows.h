// Rows of a known width in the registers of a group, as float32, whatever type they are stored in.
//
// A row is cut into *pieces* of `kVector` numbers, each of which is one load. The lanes take one
// piece each, which makes a *chunk*, and then the next.
#pragma once

#include "device.h"

namespace jaxkv {

constexpr int kPieces = kWidth / kVector;
constexpr int kChunks = (kPieces + kLanes - 1) / kLanes;
constexpr bool kIsShort =
    kChunks <= 4;  // Several rows of a longer kind would not fit in registers.
constexpr int kUnrolledChunks = kIsShort ? kChunks : 1;

using F32 = float;
using I32 = int32_t;
using U32 = uint32_t;
using Mask = bool;

inline JAXKV_INLINE U32 bits_of(F32 x) { return __float_as_uint(x); }
inline JAXKV_INLINE U32 bits_of(I32 x) { return x; }
inline JAXKV_INLINE U32 bits_of(U32 x) { return x; }
inline JAXKV_INLINE F32 with_bits(U32 bits, F32) { return __uint_as_float(bits); }
inline JAXKV_INLINE I32 with_bits(U32 bits, I32) { return bits; }
inline JAXKV_INLINE U32 with_bits(U32 bits, U32) { return bits; }

template <class To, class From>
inline JAXKV_INLINE To bit_cast(From x) {
  return with_bits(bits_of(x), To{});
}

template <class Integer>
inline JAXKV_INLINE F32 to_float(Integer x) {
  return static_cast<F32>(x);
}

inline JAXKV_INLINE U32 splat_bits(uint32_t bits) { return bits; }

}  // namespace jaxkv

#include "narrow.h"

namespace jaxkv {

template <class T>
inline JAXKV_INLINE F32 decode(T x, T type) {
  return from_bits(x.bits, type);
}

template <class T>
inline JAXKV_INLINE T encode(F32 x, T type) {
  return {static_cast<uint16_t>(to_bits(x, type))};
}

inline JAXKV_INLINE F32 decode(F32 x, F32) { return x; }
inline JAXKV_INLINE F32 encode(F32 x, F32) { return x; }
inline JAXKV_INLINE I32 decode(I32 x, I32) { return x; }
inline JAXKV_INLINE I32 encode(I32 x, I32) { return x; }
inline JAXKV_INLINE U32 decode(U32 x, U32) { return x; }
inline JAXKV_INLINE U32 encode(U32 x, U32) { return x; }
inline JAXKV_INLINE U32 decode(uint16_t x, uint16_t) { return x; }
inline JAXKV_INLINE I32 first_lane(I32 x) { return x; }

#ifdef __CUDACC_RTC__
inline JAXKV_INLINE F32 decode(float16 x, float16) {
  F32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

inline JAXKV_INLINE float16 encode(F32 x, float16) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return {bits};
}
#endif

namespace lax {
inline JAXKV_INLINE F32 sqrt(F32 x) { return sqrtf(x); }
inline JAXKV_INLINE F32 floor(F32 x) { return floorf(x); }
inline JAXKV_INLINE F32 ceil(F32 x) { return ceilf(x); }
inline JAXKV_INLINE F32 round(F32 x) { return rintf(x); }
}  // namespace lax

#define JAXKV_EACH_CHUNK JAXKV_UNROLL_CHUNKS for (int chunk = 0; chunk < kChunks; ++chunk)
#define JAXKV_EACH_NUMBER JAXKV_UNROLL for (int i = 0; i < kVector; ++i)

template <class T>
struct alignas(sizeof(T) * kVector) Stored {
  T of[kVector];
};

struct Piece {
  F32 of[kVector];
};

struct Row {
  Piece at[kChunks];
};

inline JAXKV_INLINE int piece_of(int chunk) { return chunk * kLanes + lane(); }
inline JAXKV_INLINE bool has_piece(int chunk) {
  return kPieces % kLanes == 0 || piece_of(chunk) < kPieces;
}

inline JAXKV_INLINE Piece piece_with(F32 x) {
  Piece piece;
  JAXKV_EACH_NUMBER piece.of[i] = x;
  return piece;
}

inline JAXKV_INLINE Row row_with(F32 x) {
  Row row;
  JAXKV_EACH_CHUNK row.at[chunk] = piece_with(x);
  return row;
}

template <class T>
inline JAXKV_INLINE Piece load(const T* row, int chunk) {
  Piece piece = {};
  if (has_piece(chunk)) {
    const Stored<T> stored = reinterpret_cast<const Stored<T>*>(row)[piece_of(chunk)];
    JAXKV_EACH_NUMBER piece.of[i] = decode(stored.of[i], T{});
  }
  return piece;
}

template <class T>
inline JAXKV_INLINE void store(T* row, int chunk, const Piece& piece) {
  Stored<T> stored;
  JAXKV_EACH_NUMBER stored.of[i] = encode(piece.of[i], T{});
  if (has_piece(chunk)) reinterpret_cast<Stored<T>*>(row)[piece_of(chunk)] = stored;
}

template <class T>
inline JAXKV_INLINE void store(T* row, const Row& from) {
  JAXKV_EACH_CHUNK store(row, chunk, from.at[chunk]);
}

// For arrays with one number a row, which every lane reads and the first one writes.
template <class T>
inline JAXKV_INLINE auto load_one(const T* from) {
  return decode(*from, T{});
}

template <class T, class Value>
inline JAXKV_INLINE void store_one(T* to, Value x) {
  if (lane() == 0) *to = encode(x, T{});
}

// Lanes need not move in step, so one could write a number that another has yet to read.
inline JAXKV_INLINE void wait_for_lanes() {
  if (kLanes > 1) __syncwarp(lanes_of_group());
}

// A row that a rule reads. A short one is asked for at once, to arrive while the entries are
// summed.
template <class T>
struct Fetched {
  const T* row;
  Piece held[kUnrolledChunks];

  JAXKV_INLINE explicit Fetched(const T* from) : row(from) {
    if constexpr (kIsShort) {
      JAXKV_EACH_CHUNK held[chunk] = load(from, chunk);
    }
  }

  JAXKV_INLINE F32 operator()(int chunk, int i) const {
    return kIsShort ? held[chunk].of[i] : load(row, chunk).of[i];
  }
};

// Calls `use(chunk, pieces)` with the `kCount` values that `make(chunk, i)` gives for each number.
template <int kCount, class Make, class Use>
inline JAXKV_INLINE void map_columns(Make make, Use use) {
  JAXKV_EACH_CHUNK {
    Piece pieces[kCount];
    JAXKV_EACH_NUMBER {
      const List<F32, kCount> values = make(chunk, i);
      JAXKV_UNROLL for (int k = 0; k < kCount; ++k) pieces[k].of[i] = values.at[k];
    }
    use(chunk, pieces);
  }
}

// The sum over a row of what `make` gives, in every lane.
template <class Make>
inline JAXKV_INLINE F32 sum_columns(Make make) {
  F32 sum = 0;
  JAXKV_EACH_CHUNK { JAXKV_EACH_NUMBER sum += has_piece(chunk) ? make(chunk, i) : 0; }
  JAXKV_UNROLL for (int gap = kLanes / 2; gap; gap /= 2) {
    sum += __shfl_xor_sync(lanes_of_group(), sum, gap);
  }
  return sum;
}

// One row of a sum, times a factor. If it `is_filled`, each of its numbers counts as `fill`.
template <class T>
struct Term {
  const T* row;
  F32 factor = 1;
  bool is_filled = false;
  F32 fill = 0;

  // It is read in any case. The compiler overlaps only loads that depend on no branch.
  JAXKV_INLINE Piece piece(int chunk) const {
    Piece piece = load(row, chunk);
    JAXKV_EACH_NUMBER piece.of[i] = is_filled ? fill : piece.of[i];
    return piece;
  }
};

// Calls `use(k, chunk, piece, factor)` for `term_at(0)` to `term_at(kCount - 1)`, in that order. A
// chunk of them all is asked for at once.
template <int kCount, class TermAt, class Use>
inline JAXKV_INLINE void read_terms(TermAt term_at, Use use) {
  decltype(term_at(0)) terms[kCount];
  JAXKV_UNROLL for (int k = 0; k < kCount; ++k) terms[k] = term_at(k);
  JAXKV_EACH_CHUNK {
    Piece pieces[kCount];
    JAXKV_UNROLL for (int k = 0; k < kCount; ++k) pieces[k] = terms[k].piece(chunk);
    JAXKV_UNROLL for (int k = 0; k < kCount; ++k) use(k, chunk, pieces[k], terms[k].factor);
  }
}

// Adds `term_at(0)` to `term_at(count - 1)`, in that order, with several loads in flight.
template <class TermAt>
inline JAXKV_INLINE void add_up(Row& sum, int count, TermAt term_at) {
  int done = 0;
  const auto next = [&](int k) JAXKV_INLINE { return term_at(done + k); };
  const auto add = [&](int, int chunk, const Piece& piece, F32 factor) JAXKV_INLINE {
    JAXKV_EACH_NUMBER sum.at[chunk].of[i] += piece.of[i] * factor;
  };
  JAXKV_NO_UNROLL for (; done + kInFlight <= count; done += kInFlight)
      read_terms<kInFlight>(next, add);
  JAXKV_NO_UNROLL for (; done < count; ++done) read_terms<1>(next, add);
}

}  // namespace jaxkv

#include "arithmetic.h"
