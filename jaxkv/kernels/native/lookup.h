// Reading rows, and the sums of bags of them.
#pragma once

#include "lanes.h"

namespace jaxkv {

// Operands: numbers (rows, the bits of the fill value), ids, the table, and perhaps a factor for
// each id. The result has a row for each bag, which is a run of ids of a common length.
template <class Stored, class Result, bool kFills, bool kPools, bool kWeighs>
void look_up(const Share& share) {
  constexpr int64_t kAhead = rows_ahead(kWidth * sizeof(Stored));
  const int32_t* ids = share.operands[kIds].as<int32_t>();
  const Stored* table = share.operands[2].as<Stored>();
  const float* factors = kWeighs ? share.operands[3].as<float>() : nullptr;
  Result* results = share.results[0].as<Result>();
  const int32_t last = static_cast<int32_t>(share.operands[2].length - 1);
  const int64_t length = kPools ? share.operands[kIds].length / share.results[0].length : 1;
  const int64_t end = share.end * length;

  Stored filling[kFills ? kWidth : 1];
  const F32 fill = F32(splat_bits(share.operands[kNumbers].as<uint32_t>()[1]));
  for (int chunk = 0; kFills && chunk < kChunks; ++chunk) store(filling, chunk, fill);

  const auto row_at = [&](int64_t position) JAXKV_INLINE -> const Stored* {
    const int32_t id = ids[position], nearest = id < 0 ? 0 : id > last ? last : id;
    return kFills && id != nearest ? filling : table + int64_t{nearest} * kWidth;
  };
  const auto next_row = [&](int64_t position) JAXKV_INLINE {
    if (position + kAhead < end) prefetch(row_at(position + kAhead));
    return row_at(position);
  };

  int64_t position = share.begin * length;
  for (int64_t i = position; i < position + kAhead && i < end; ++i) prefetch(row_at(i));
  for (int64_t bag = share.begin; bag < share.end; ++bag) {
    Result* result = results + bag * kWidth;
    if constexpr (kPools) {
      F32 sums[kChunks] = {};
      for (int64_t i = 0; i < length; ++i, ++position) {
        const Stored* row = next_row(position);
        const F32 factor = splat(kWeighs ? factors[position] : 1);
#pragma GCC unroll 8
        for (int chunk = 0; chunk < kChunks; ++chunk) {
          sums[chunk] += kWeighs ? load(row, chunk) * factor : load(row, chunk);
        }
      }
#pragma GCC unroll 8
      for (int chunk = 0; chunk < kChunks; ++chunk) store(result, chunk, sums[chunk]);
    } else {
      const Stored* row = next_row(bag);
#pragma GCC unroll 8
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        __builtin_memcpy(result + start_of(chunk), row + start_of(chunk), kLanes * sizeof(Stored));
      }
    }
  }
}

}  // namespace jaxkv
