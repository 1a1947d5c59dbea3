// Visiting each distinct row once, with the sum of its entries.
#pragma once

#include "lanes.h"

namespace jaxkv {

// Operands: numbers, ids, the entries' values, perhaps each entry's row among those, perhaps a
// factor for each entry, and then the visitor's own. `Visitor` is generated from a traced function.
template <class Value, bool kHasSources, bool kWeighs, class Visitor>
void visit(const Share& share) {
  constexpr int64_t kAhead = rows_ahead(Visitor::kBytes);
  const Value* values = share.operands[2].as<Value>();
  const uint32_t* sources = kHasSources ? share.operands[3].as<uint32_t>() : nullptr;
  const float* factors = kWeighs ? share.operands[3 + kHasSources].as<float>() : nullptr;
  const int64_t num_values = share.operands[2].length;
  static constexpr Value kZeros[kWidth] = {};
  const Entry* entries = share.entries;
  const int32_t* firsts = share.firsts;
  const int64_t end = share.end;
  const Visitor visitor{share.operands, share.results};

  const auto value_of = [&](const Entry& entry) JAXKV_INLINE {
    const uint32_t source = kHasSources ? sources[entry.position] : entry.position;
    return source < num_values ? values + int64_t{source} * kWidth : kZeros;
  };
  const auto fetch = [&](int64_t i) JAXKV_INLINE {
    visitor.fetch(entries[firsts[i]].id);
    prefetch(value_of(entries[firsts[i]]));
  };

  for (int64_t i = 0; i < kAhead && i < end; ++i) fetch(i);
  for (int64_t i = 0; i < share.num_vacant; ++i) visitor.vacate(share.vacant[i]);
  for (int64_t i = 0; i < end; ++i) {
    if (i + kAhead < end) fetch(i + kAhead);
    F32 sums[kChunks];
    const auto take = [&](const Entry& entry, bool starts) JAXKV_INLINE {
      const Value* value = value_of(entry);
      const F32 factor = splat(kWeighs ? factors[entry.position] : 1);
#pragma GCC unroll 16
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const F32 part = kWeighs ? load(value, chunk) * factor : load(value, chunk);
        sums[chunk] = starts ? part : sums[chunk] + part;
      }
    };
    const Entry& first = entries[firsts[i]];
    take(first, true);
    int32_t count = 1;
    for (int32_t e = first.next; e; e = entries[e].next, ++count) take(entries[e], false);
    visitor.visit(first.id, share.place(first), sums, count);
  }
}

}  // namespace jaxkv
