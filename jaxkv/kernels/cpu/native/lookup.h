// Reading rows, and the sums of bags of them.
#pragma once

#include "lanes.h"

namespace jaxkv {

// Operands: numbers (rows, the bits of the fill value), ids, the table, perhaps a factor for each
// id, perhaps offsets, perhaps further rows, and a word that is ignored. The result has a row for
// each bag, which is a run of ids: from one offset to the next, or of a common length. The table's
// rows start `kPitch` numbers apart.
template <class Stored, class Result, int kPitch, bool kFills, bool kPools, bool kWeighs,
          bool kIsRagged, bool kHasAppendix>
void look_up(const Share& share) {
  constexpr int64_t kAhead = rows_ahead(kWidth * sizeof(Stored));
  const int32_t* ids = share.operands[kIds].as<int32_t>();
  const Stored* table = share.operands[2].as<Stored>();
  const float* factors = kWeighs ? share.operands[3].as<float>() : nullptr;
  Result* results = share.results[0].as<Result>();
  const int32_t last = static_cast<int32_t>(share.num_rows() - 1);
  const int32_t* offsets = kIsRagged ? share.operands[3 + kWeighs].as<int32_t>() : nullptr;
  const Stored* appendix = share.operands[3 + kWeighs + kIsRagged].as<Stored>();
  const int64_t own_rows = share.operands[2].length;
  const int64_t count = share.operands[kIds].length;
  const int64_t length = kPools ? count / share.results[0].length : 1;
  const auto start_of_bag = [&](int64_t bag) JAXKV_INLINE -> int64_t {
    if (!kIsRagged) return bag * length;
    return offsets[bag] < 0 ? 0 : offsets[bag] > count ? count : offsets[bag];
  };
  const int64_t begin = start_of_bag(share.begin), end = start_of_bag(share.end);

  Stored filling[kFills ? kWidth : 1];
  const F32 fill = F32(splat_bits(share.operands[kNumbers].as<uint32_t>()[1]));
  for (int chunk = 0; kFills && chunk < kChunks; ++chunk) store(filling, chunk, fill);

  const auto row_at = [&](int64_t position) JAXKV_INLINE -> const Stored* {
    const int32_t id = ids[position], nearest = id < 0 ? 0 : id > last ? last : id;
    // Arithmetic picks the array, since a branch could not be predicted.
    const Stored* const starts[] = {table, appendix};
    const bool is_further = kHasAppendix && nearest >= own_rows;
    const Stored* row = starts[is_further] + (nearest - is_further * own_rows) * kPitch;
    return kFills && id != nearest ? filling : row;
  };
  const auto next_row = [&](int64_t position) JAXKV_INLINE {
    if (position + kAhead < end) prefetch(row_at(position + kAhead));
    return row_at(position);
  };

  for (int64_t i = begin; i < begin + kAhead && i < end; ++i) prefetch(row_at(i));
  for (int64_t bag = share.begin; bag < share.end; ++bag) {
    Result* result = results + bag * kWidth;
    if constexpr (kPools) {
      F32 sums[kChunks] = {};
      const int64_t stop = start_of_bag(bag + 1);
      for (int64_t position = start_of_bag(bag); position < stop; ++position) {
        const Stored* row = next_row(position);
        const F32 factor = splat(kWeighs ? factors[position] : 1);
#pragma GCC unroll 16
        for (int chunk = 0; chunk < kChunks; ++chunk) {
          sums[chunk] += kWeighs ? load(row, chunk) * factor : load(row, chunk);
        }
      }
#pragma GCC unroll 16
      for (int chunk = 0; chunk < kChunks; ++chunk) store(result, chunk, sums[chunk]);
    } else {
      const Stored* row = next_row(bag);
#pragma GCC unroll 16
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        __builtin_memcpy(result + start_of(chunk), row + start_of(chunk), kLanes * sizeof(Stored));
      }
    }
  }
}

}  // namespace jaxkv
