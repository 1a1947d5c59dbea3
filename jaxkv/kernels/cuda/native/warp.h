// Counting, ranking and selecting over a whole launch, with one thread for each item.
//
// One launch adds its items to a tree of counters, and a later one reads the tree. The additions
// are of integers, so their order changes nothing, and no block ever waits for another. Counters
// start at zero. All 32 lanes of a warp must call these functions together.
#pragma once

#include "device.h"

namespace jaxkv {

constexpr int kWarp = 32;
constexpr uint32_t kWholeWarp = 0xFFFFFFFFu;

inline JAXKV_INLINE int warp_lane() { return threadIdx.x % kWarp; }
inline JAXKV_INLINE int first_lane(uint32_t lanes) { return __ffs(lanes) - 1; }

// Calls `use(i)` for each of `count` items, and for as many more as fill the last warp. This is one
// `thread` of some whole warps.
template <class Use>
inline JAXKV_INLINE void for_each_item(int count, int thread, int threads, Use use) {
  JAXKV_NO_UNROLL for (int i = thread; i - warp_lane() < count; i += threads) use(i);
}

// The sum of the lanes' numbers, and that of the lanes before this one.
struct WarpSum {
  int total, before = 0;

  JAXKV_INLINE explicit WarpSum(int own) : total(own) {
    JAXKV_UNROLL for (int gap = 1; gap < kWarp; gap *= 2) {
      const int other = __shfl_sync(kWholeWarp, total, warp_lane() ^ gap);
      total += other, before += warp_lane() & gap ? other : 0;
    }
  }
};

// A flag for each of `size` items. The lowest level has a word of bits for each warp. Each further
// one has the sums of 32 nodes of the level below, until there are no more than 32.
struct Flags {
  int32_t* words;
  int size;

  static JAXKV_INLINE int nodes_over(int count) { return (count + kWarp - 1) / kWarp; }

  JAXKV_INLINE void set(int item, bool flag) const {
    const uint32_t bits = __ballot_sync(kWholeWarp, flag);
    if (warp_lane() || !bits) return;
    int32_t* level = words;
    int node = item / kWarp;
    level[node] = bits;
    for (int count = nodes_over(size); count > kWarp; count = nodes_over(count)) {
      level += count, node /= kWarp;
      atomicAdd(level + node, __popc(bits));
    }
  }

  // A single lane may call this one.
  JAXKV_INLINE bool has(int item) const {
    return uint32_t(words[item / kWarp]) >> item % kWarp & 1;
  }

  // How many of the earlier items are flagged.
  JAXKV_INLINE int before(int item) const {
    const int32_t* level = words;
    int node = item / kWarp, sum = 0;
    for (int count = nodes_over(size);; level += count, count = nodes_over(count), node /= kWarp) {
      if (warp_lane() < node % kWarp) sum += value_at(level, node - node % kWarp + warp_lane());
      if (count <= kWarp) break;
    }
    return WarpSum(sum).total + __popc(words[item / kWarp] & ((1u << item % kWarp) - 1));
  }

  JAXKV_INLINE int total() const {
    const int32_t* level = words;
    int count = nodes_over(size);
    for (; count > kWarp; count = nodes_over(count)) level += count;
    return WarpSum(warp_lane() < count ? value_at(level, warp_lane()) : 0).total;
  }

  JAXKV_INLINE int value_at(const int32_t* level, int node) const {
    return level == words ? __popc(level[node]) : level[node];
  }
};

// How many items have each 16-bit digit: a counter for each upper byte, and then one for each
// digit.
struct Histogram {
  static constexpr int kBits = 16, kBytes = 256, kPerLane = kBytes / kWarp;
  static constexpr int kRoom = kBytes + kBytes * kBytes;
  int32_t* counters;

  // A negative digit is not counted.
  JAXKV_INLINE void add(int digit) const {
    add_to(counters, digit < 0 ? -1 : digit / kBytes);
    add_to(counters + kBytes, digit);
  }

  // The digit that sorting would put at `rank`, which becomes its rank among those equal to it.
  JAXKV_INLINE int digit_at(int& rank) const {
    const int upper = byte_at(counters, rank);
    return upper * kBytes + byte_at(counters + kBytes + upper * kBytes, rank);
  }

  // Most items may have the same digit, so a warp adds once for all of them.
  static JAXKV_INLINE void add_to(int32_t* counters, int index) {
    const uint32_t peers = __match_any_sync(kWholeWarp, index);
    if (index >= 0 && warp_lane() == first_lane(peers)) atomicAdd(counters + index, __popc(peers));
  }

  static JAXKV_INLINE int byte_at(const int32_t* counters, int& rank) {
    int own[kPerLane], sum = 0, byte = warp_lane() * kPerLane;
    JAXKV_UNROLL for (int k = 0; k < kPerLane; ++k) sum += own[k] = counters[byte + k];
    int left = rank - WarpSum(sum).before;
    const int holder = first_lane(__ballot_sync(kWholeWarp, left < sum));
    bool passes = true;
    JAXKV_UNROLL for (int k = 0; k < kPerLane; ++k) {
      passes &= left >= own[k];
      if (passes) left -= own[k], ++byte;
    }
    rank = __shfl_sync(kWholeWarp, left, holder);
    return __shfl_sync(kWholeWarp, byte, holder);
  }
};

}  // namespace jaxkv
