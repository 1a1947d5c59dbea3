// Reading rows, and the sums of bags of them. A group sums one bag, or copies `kInFlight` rows.
#pragma once

#include "rows.h"

namespace jaxkv {

// The ids, factors and offsets of all tables are joined. Each table has one result.
enum Operand { kIds, kFactors, kOffsets, kFirstTable };
enum TableNumber { kBags = 1, kFirstId, kCount, kRows, kPooling, kLayout, kFills, kFill, kOwn };
// The layout of even bags is their length, and that of ragged ones the place of their first offset.
enum Pooling { kSingle, kEven, kRagged };

// A table's rows start `kPitch` numbers apart.
template <class T, int kPitch, bool kWeighs>
inline JAXKV_INLINE void look_up(const Arguments& arguments) {
  const Place place(arguments, kOwn);
  const uint32_t* own = place.own;
  const int table = place.table, group = place.group;
  const int bags = own[kBags], bag = own[kPooling] == kSingle ? group * kInFlight : group;
  if (bag >= bags) return;
  const int32_t* ids = arguments.operand<int32_t>(kIds) + own[kFirstId];
  const T* rows = arguments.operand<T>(kFirstTable + table);
  const int last = own[kRows] - 1;

  const auto term_at = [&](int entry) JAXKV_INLINE {
    const int id = ids[entry], nearest = greater(0, lesser(id, last));
    const F32 factor = kWeighs ? arguments.operand<F32>(kFactors)[own[kFirstId] + entry] : 1;
    const bool is_filled = (id != nearest) & (own[kFills] != 0);
    return Term<T>{rows + int64_t{nearest} * kPitch, factor, is_filled, bit_cast<F32>(own[kFill])};
  };

  if (own[kPooling] == kSingle) {
    T* result = arguments.result<T>(table) + int64_t{bag} * kWidth;
    const auto next = [&](int k) JAXKV_INLINE { return term_at(lesser(bag + k, bags - 1)); };
    read_terms<kInFlight>(next, [&](int k, int chunk, const Piece& piece, F32) JAXKV_INLINE {
      if (bag + k < bags) store(result + k * kWidth, chunk, piece);
    });
    return;
  }
  int begin = bag * own[kLayout], count = own[kLayout];
  if (own[kPooling] == kRagged) {
    const int32_t* offsets = arguments.operand<int32_t>(kOffsets) + own[kLayout] + bag;
    begin = greater(0, lesser(offsets[0], own[kCount]));
    count = greater(0, lesser(offsets[1], own[kCount])) - begin;
  }
  Row sum = row_with(0);
  add_up(sum, count, [&](int k) JAXKV_INLINE { return term_at(begin + k); });
  store(arguments.result<F32>(table) + int64_t{bag} * kWidth, sum);
}

}  // namespace jaxkv
