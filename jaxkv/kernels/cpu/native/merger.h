// Finding the repeated ids among one thread's rows.
#pragma once

#include <stdlib.h>
#include <string.h>

#include "kernel.h"

namespace jaxkv {

// Memory that a thread keeps between calls, since fresh pages cost more than the merge itself.
template <class T>
class Scratch {
 public:
  ~Scratch() { free(data_); }

  T* reserve(int64_t count) {
    if (count > capacity_) {
      free(data_);
      data_ = static_cast<T*>(malloc(count * sizeof(T)));
      capacity_ = data_ ? count : 0;
    }
    return data_;
  }

 private:
  T* data_ = nullptr;
  int64_t capacity_ = 0;
};

// Each row belongs to one of `parts`, so threads need no locks, and a row's entries are summed in
// the same order however many there are.
class Merger {
 public:
  // Fills in the share of one part. Returns false if there is no memory for that.
  bool merge(Share& share, uint32_t part, uint32_t parts, bool lists) {
    const int32_t* ids = share.operands[kIds].as<int32_t>();
    const int64_t size = share.operands[kIds].length;
    const uint32_t num_rows = share.num_rows();
    Entry* entries = entries_.reserve(size + 2);
    int32_t* firsts = firsts_.reserve(size + 1);
    int32_t* vacant = vacant_.reserve(size + 1);
    if (!entries || !firsts || !vacant) return false;

    // Here and below, each item is written and then kept or not, since a branch would mispredict.
    int64_t count = 0;
    for (int64_t i = 0; i < size; ++i) {
      const uint32_t id = ids[i];
      entries[count + 1] = {ids[i], static_cast<int32_t>(i), 0, 1};
      count += (id < num_rows) & (owner(id, parts) == part);
    }

    int bits = 4;
    while (bits < 32 && (int64_t{1} << bits) < kSlotsPerEntry * count) ++bits;
    share.is_by_id = num_rows <= size;
    const bool is_direct = share.is_by_id || num_rows <= int64_t{1} << bits;
    const int64_t num_slots = is_direct ? num_rows : int64_t{1} << bits;
    int32_t* slots = slots_.reserve(num_slots + 1);
    if (!slots) return false;
    memset(slots, 0, num_slots * sizeof *slots);
    entries[0] = {};
    is_direct ? chain<true>(entries, count, slots, bits)
              : chain<false>(entries, count, slots, bits);

    int64_t distinct = 0, num_vacant = 0;
    for (int64_t e = 1; e <= count; ++e) {
      firsts[distinct] = static_cast<int32_t>(e);
      distinct += entries[e].is_first;
    }
    if (lists && share.is_by_id) {
      for (uint32_t id = 0; id < num_rows; ++id) {
        vacant[num_vacant] = id;
        num_vacant += !slots[id] & (owner(id, parts) == part);
      }
    } else if (lists) {
      for (int64_t e = 1; e <= count; ++e) {
        vacant[num_vacant] = entries[e].position;
        num_vacant += !entries[e].is_first;
      }
      for (int64_t i = size * part / parts, end = size * (part + 1) / parts; i < end; ++i) {
        vacant[num_vacant] = static_cast<int32_t>(i);
        num_vacant += static_cast<uint32_t>(ids[i]) >= num_rows;
      }
    }
    share.begin = 0, share.end = distinct, share.num_vacant = num_vacant;
    share.entries = entries, share.firsts = firsts, share.vacant = vacant;
    return true;
  }

  // The same for a range of the entries, each of which is visited by itself.
  bool list(Share& share, uint32_t part, uint32_t parts, bool lists) {
    const int32_t* ids = share.operands[kIds].as<int32_t>();
    const int64_t size = share.operands[kIds].length;
    const int64_t begin = size * part / parts, end = size * (part + 1) / parts;
    const uint32_t num_rows = share.num_rows();
    Entry* entries = entries_.reserve(end - begin + 1);
    int32_t* firsts = firsts_.reserve(end - begin + 1);
    int32_t* vacant = vacant_.reserve(end - begin + 1);
    if (!entries || !firsts || !vacant) return false;

    int32_t count = 0, num_vacant = 0;
    for (int32_t i = static_cast<int32_t>(begin); i < end; ++i) {
      const bool is_listed = static_cast<uint32_t>(ids[i]) < num_rows;
      entries[count] = {ids[i], i, 0, 1}, firsts[count] = count, vacant[num_vacant] = i;
      count += is_listed, num_vacant += !is_listed;
    }
    share.begin = 0, share.end = count, share.num_vacant = lists ? num_vacant : 0;
    share.entries = entries, share.firsts = firsts, share.vacant = vacant;
    return true;
  }

 private:
  static constexpr int64_t kSlotsPerEntry = 8;  // Fewer cost collisions; more cost cache.

  // Sixteen neighbours go together, since narrow rows share a cache line.
  static uint32_t owner(uint32_t id, uint32_t parts) {
    return static_cast<uint32_t>(uint64_t{(id >> 4) * 0x9E3779B1u} * parts >> 32);
  }

  // A product alone sends ids of certain strides to a handful of slots.
  static uint32_t hash(uint32_t id) {
    id *= 0x85EBCA6Bu;
    return (id ^ (id >> 15)) * 0xC2B2AE35u;
  }

  // Goes backwards, so that each entry is put in front of the later ones of its id.
  template <bool kIsDirect>
  static void chain(Entry* entries, int64_t count, int32_t* slots, int bits) {
    const uint32_t mask = ~0u >> (32 - bits);
    for (int64_t e = count; e > 0; --e) {
      const int32_t id = entries[e].id;
      uint32_t slot = kIsDirect ? id : hash(id) >> (32 - bits);
      // One test for "taken, and by another id", which is rarely true. Two would mispredict.
      while (!kIsDirect && (-slots[slot] >> 31 & (entries[slots[slot]].id ^ id)) != 0) {
        slot = (slot + 1) & mask;
      }
      const int32_t later = slots[slot];
      entries[e].next = later;
      entries[later].is_first = 0;
      slots[slot] = static_cast<int32_t>(e);
    }
  }

  Scratch<Entry> entries_;
  Scratch<int32_t> firsts_, vacant_, slots_;
};

}  // namespace jaxkv
