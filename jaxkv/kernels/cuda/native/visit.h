// Visiting each distinct row once, with the sum of its entries, which are added in a fixed order.
//
// A hot id must not be summed by one group alone. So each aligned *tile* of `kFan` entries that has
// a single key is summed first, by a group of its own, then each tile of `kFan` such tiles, and so
// on, a launch for each *level*. The group at the start of a run then adds the run's edges at each
// level. Tiles of several keys are never written or read. Tiles count from their table's first
// entry, so a sum does not depend on the other tables.
#pragma once

#include "rows.h"
#include "runs.h"

namespace jaxkv {

constexpr int kFan = 1 << kFanBits;

// These are joined for all tables. Each table's own operands follow, and start with its values.
enum VisitOperand { kSources = kItems + 1, kFactors, kTiles, kScalars, kSharedOperands };

// Whether a table's tiles of this level are summed. Entries are level 0.
inline JAXKV_INLINE bool has_level(const Runs& runs, int level) {
  return int64_t{runs.count} >> level * kFanBits >= kLeastTiles;
}

// Where a table's tiles of a level start in the scratch. Each level follows the one below.
inline JAXKV_INLINE int64_t first_tile(const Runs& runs, int level) {
  int first = runs.own[kFirstTile];
  JAXKV_NO_UNROLL while (--level) first += runs.count >> level * kFanBits;
  return int64_t{first} * kWidth;
}

// Finds an entry's row of values. `kByPosition` says that items are positions. Unless it `kMerges`,
// the keys are not sorted.
template <class T, bool kMerges, bool kByPosition, bool kHasSources, bool kWeighs>
struct Reader {
  static constexpr bool kIsSorted = kMerges;

  static JAXKV_INLINE Term<T> at(const Arguments& arguments, const Runs& runs, int own_operands,
                                 int entry) {
    const int item = kMerges ? runs.items[entry] : entry;
    const uint32_t last = runs.own[kValues] - 1;
    const uint32_t joined = runs.own[kFirstEntry] + item;
    uint32_t source = item;
    if (kByPosition && kHasSources) source = arguments.operand<int32_t>(kSources)[joined];
    const T* values = arguments.operand<T>(kSharedOperands + runs.table * own_operands);
    const F32 factor = kWeighs ? arguments.operand<F32>(kFactors)[joined] : 1;
    return {values + int64_t{source < last ? source : last} * kWidth, factor, source > last};
  }
};

// Sums one tile of a level, from `term_at(runs, k)` for its items one level down.
template <class TermAt>
inline JAXKV_INLINE void sum_tile(const Arguments& arguments, int level, TermAt term_at) {
  const int shift = level * kFanBits;
  const Runs runs(arguments);
  const int tile = runs.group;
  if (tile >= runs.count >> shift) return;
  const int begin = tile << shift, last = ((tile + 1) << shift) - 1;
  if (runs.keys[begin] != runs.keys[last] || runs.is_padding(begin)) return;
  Row sum = row_with(-0.0f);  // Which leaves the sign of a zero as it is.
  add_up(sum, kFan, [&](int k) JAXKV_INLINE { return term_at(runs, tile * kFan + k); });
  F32* tiles = arguments.result<F32>(0) + first_tile(runs, level);
  store(tiles + int64_t{tile} * kWidth, sum);
}

// Level 1. The only operand of a table is its values.
template <class Read>
inline JAXKV_INLINE void sum_entries(const Arguments& arguments) {
  sum_tile(arguments, 1, [&](const Runs& runs, int entry) JAXKV_INLINE {
    return Read::at(arguments, runs, 1, entry);
  });
}

// A higher level, which is the launch's option, in the scratch that has those below.
inline JAXKV_INLINE void sum_tiles(const Arguments& arguments) {
  const int level = arguments.numbers[kOption];
  sum_tile(arguments, level, [&](const Runs& runs, int tile) JAXKV_INLINE {
    const F32* below = arguments.result<F32>(0) + first_tile(runs, level - 1);
    return Term<F32>{below + int64_t{tile} * kWidth};
  });
}

// Adds the items of [begin, end) that are in no whole tile, and leaves the range of those tiles.
template <class TermAt>
inline JAXKV_INLINE void add_edges(Row& sum, int& begin, int& end, bool has_tiles, TermAt term_at) {
  const int first = has_tiles ? lesser(end, (begin + kFan - 1) & -kFan) : end;
  const int last = greater(first, end & -kFan), left = first - begin;
  add_up(sum, left + end - last,
         [&](int k) JAXKV_INLINE { return term_at(k < left ? begin + k : last + k - left); });
  begin = first >> kFanBits, end = last >> kFanBits;
}

template <class Read>
inline JAXKV_INLINE Row sum_of_run(const Arguments& arguments, const Runs& runs, int own_operands,
                                   int begin, bool is_alone) {
  Row sum = row_with(-0.0f);
  const auto entry_at = [&](int entry)
                            JAXKV_INLINE { return Read::at(arguments, runs, own_operands, entry); };
  if (is_alone) {  // Most runs have a single entry.
    add_up(sum, 1, [&](int) JAXKV_INLINE { return entry_at(begin); });
    return sum;
  }
  int end = runs.end_of_run(begin);
  add_edges(sum, begin, end, has_level(runs, 1), entry_at);
  JAXKV_NO_UNROLL for (int level = 1; begin < end; ++level) {
    const F32* tiles = arguments.operand<F32>(kTiles) + first_tile(runs, level);
    add_edges(sum, begin, end, has_level(runs, level + 1),
              [&](int tile) JAXKV_INLINE { return Term<F32>{tiles + int64_t{tile} * kWidth}; });
  }
  return sum;
}

// Each group takes as many entries as the launch's option says, and visits the rows whose runs
// start there. `Visitor` is generated from a rule's graph. Its numbers follow those of its table.
template <class Read, class Visitor>
inline JAXKV_INLINE void visit(const Arguments& arguments) {
  const Runs runs(arguments, Visitor::kNumbers);
  const Visitor visitor{{arguments.operands + kSharedOperands + runs.table * Visitor::kOperands,
                         arguments.results + runs.table * Visitor::kResults, runs.own + kOwn},
                        arguments.operand<uint32_t>(kScalars) + runs.table * Visitor::kScalars};
  const int count = Visitor::kIsCounted ? lesser(runs.count, visitor.scalars[0]) : runs.count;
  const int turns = arguments.numbers[kOption], stop = lesser((runs.group + 1) * turns, count);
  JAXKV_NO_UNROLL for (int entry = runs.group * turns; entry < stop; ++entry) {
    const bool starts = !runs.is_padding(entry) & (!Read::kIsSorted || runs.starts_run(entry));
    const bool ends = !Read::kIsSorted || runs.ends_run(entry);
    const bool is_by_id = Read::kIsSorted && runs.is_by_id();
    int place = entry;
    if constexpr (Read::kIsSorted && Visitor::kHasPlaces)
      place = is_by_id ? runs.id(entry) : runs.items[entry];
    if constexpr (Visitor::kLists) {
      if (is_by_id ? entry < runs.num_rows() && !runs.lists(entry) : !starts)
        visitor.vacate(is_by_id ? entry : place, runs.num_rows());
    }
    if (!starts) continue;
    const auto sum = [&]() JAXKV_INLINE {
      return sum_of_run<Read>(arguments, runs, Visitor::kOperands, entry, ends);
    };
    const auto length = [&]() JAXKV_INLINE { return ends ? 1 : runs.end_of_run(entry) - entry; };
    visitor.visit(runs.id(entry), place, sum, length);
  }
}

}  // namespace jaxkv
