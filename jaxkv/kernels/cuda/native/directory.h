// Finding and changing the rows of keys, with the results and the words that the CPU's kernels
// give.
//
// Each function below is one launch for all directories, with a thread for each key or each sampled
// row. What one thread writes, another reads only in a later launch, except in the two places that
// say why that is safe. So nothing depends on the order of blocks, or on which of them run
// together. The host is never told how many keys are new: a launch that has nothing to do ends at
// once.
#pragma once

#include "warp.h"

#include "slots.h"

namespace jaxkv {

enum Operand { kKeys, kWords, kTotals, kOwnOperands };
// A directory's numbers that follow those of its slots. The including file defines `Part`, which
// names the parts of a plan's scratch. The start of each comes last, and then their end.
enum Setting { kNumThreads = kSlotsNumbers, kNumKeys, kNumSamples, kTableBits, kEviction, kStarts };

// The arguments of this thread's directory, and which of its threads this is. The launch's option
// has a byte for how many operands each directory has, and one for how many results.
struct Own : Arguments {
  int thread;

  JAXKV_INLINE explicit Own(const Arguments& all) {
    const Place place(all, 1 + kStarts + int{kParts} + 1);
    operands = all.operands + place.table * (all.numbers[kOption] >> 8);
    results = all.results + place.table * (all.numbers[kOption] & 0xFF);
    numbers = place.own + 1, thread = place.group;
  }
};

template <class Word>
struct Directory : Slots<Word> {
  Own arguments;
  const Key* keys;
  int count;

  JAXKV_INLINE Directory(const Own& own, Word* words)
      : Slots<Word>(own.numbers, words, own.operand<int32_t>(kTotals)),
        arguments(own),
        keys(own.operand<Key>(kKeys)),
        count(own.numbers[kNumKeys]) {}

  JAXKV_INLINE bool is_first_thread() const { return arguments.thread == 0; }

  template <class Use>
  JAXKV_INLINE void for_each(int items, Use use) const {
    for_each_item(items, arguments.thread, arguments.numbers[kNumThreads], use);
  }

  template <class Use>
  JAXKV_INLINE void for_each_key(Use use) const {
    for_each(count, use);
  }
};

inline JAXKV_INLINE void find(const Arguments& all) {
  const Own arguments(all);
  const Directory<const int32_t> own(arguments, arguments.operand<int32_t>(kWords));
  own.for_each_key([&](int i) JAXKV_INLINE {
    if (i >= own.count) return;
    const int32_t entry = own.is_padding(own.keys[i]) ? 0 : own.find(own.keys[i]);
    arguments.result<int32_t>(0)[i] = entry ? own.row_of(entry) : -1;
  });
}

// The distinct keys of a batch, by open addressing. Which slot a key gets depends on timing, but
// what the slot holds in the end does not.
struct Batch {
  struct Slot {
    int32_t first;  // The position of the key's first listing, plus one.
    int32_t times;
  };
  const Key* keys;
  Slot* slots;
  int bits;

  JAXKV_INLINE uint32_t home_of(Key key) const { return hash_of(key) >> (32 - bits); }
  JAXKV_INLINE uint32_t after(uint32_t slot) const { return (slot + 1) & ((1u << bits) - 1); }

  // Threads race here. But a slot that is taken always names a listing of the same key, and the
  // keys do not change, so a stale read does no harm.
  JAXKV_INLINE int add(int position, int times) const {
    for (uint32_t slot = home_of(keys[position]);; slot = after(slot)) {
      int32_t first = static_cast<volatile int32_t&>(slots[slot].first);
      if (!first) first = atomicCAS(&slots[slot].first, 0, position + 1);
      if (first && !(keys[first - 1] == keys[position])) continue;
      if (first > position + 1) atomicMin(&slots[slot].first, position + 1);
      atomicAdd(&slots[slot].times, times);
      return slot;
    }
  }

  JAXKV_INLINE bool has(Key key) const {
    uint32_t slot = home_of(key);
    while (slots[slot].first && !(keys[slots[slot].first - 1] == key)) slot = after(slot);
    return slots[slot].first;
  }
};

// The score of the last victim is found a digit at a time. A cut has its digits so far, and its
// rank among the scores that start with those.
struct Cut {
  uint32_t low, high;
  int rank;

  JAXKV_INLINE uint64_t digits() const { return uint64_t{high} << 32 | low; }
};

constexpr int kDigits = 64 / Histogram::kBits;

// What one launch tells the later ones. Each number is written once, by the first thread.
struct Summary {
  int missing, unused, samples, evicted;
  Cut cuts[kDigits];
};

static_assert(sizeof(Summary) <= 4 * kSummaryRoom && kDigits * Histogram::kRoom <= kHistogramsRoom);

// The launches of a plan. Their first result is the scratch.
struct Planner : Directory<const int32_t> {
  JAXKV_INLINE explicit Planner(const Own& own) : Directory(own, own.operand<int32_t>(kWords)) {}

  template <class T = int32_t>
  JAXKV_INLINE T* part(Part name) const {
    return reinterpret_cast<T*>(arguments.result<int32_t>(0) + numbers[kStarts + int{name}]);
  }

  JAXKV_INLINE Summary& summary() const { return *part<Summary>(kSummary); }
  JAXKV_INLINE Flags of_keys(Part name) const { return {part(name), count}; }
  JAXKV_INLINE Flags of_samples(Part name) const { return {part(name), int(numbers[kNumSamples])}; }
  JAXKV_INLINE Batch batch() const {
    return {keys, part<Batch::Slot>(kTable), int(numbers[kTableBits])};
  }
  JAXKV_INLINE Histogram histogram(int digit) const {
    return {part(kHistograms) + digit * Histogram::kRoom};
  }

  // Whether a sampled row may be evicted.
  JAXKV_INLINE bool is_candidate(int i) const {
    return i < summary().samples && of_samples(kAbsent).has(i);
  }

  // The cut with one more digit, which the launch before has counted.
  JAXKV_INLINE Cut extended(Cut cut, int digit) const {
    const uint64_t digits = cut.digits() << Histogram::kBits | histogram(digit).digit_at(cut.rank);
    cut.low = uint32_t(digits), cut.high = uint32_t(digits >> 32);
    if (is_first_thread()) summary().cuts[digit] = cut;
    return cut;
  }
};

inline JAXKV_INLINE void clear_scratch(const Arguments& arguments) {
  const Planner own{Own(arguments)};
  const int count = own.part(kParts) - own.part(kTable);
  own.for_each(count, [&](int i) JAXKV_INLINE {
    if (i < count) own.part(kTable)[i] = 0;
  });
}

// Enters the keys in the batch's table, and notes their slots. A warp enters a hot key only once.
inline JAXKV_INLINE void group_keys(const Arguments& arguments) {
  const Planner own{Own(arguments)};
  own.for_each_key([&](int i) JAXKV_INLINE {
    // The lanes past the end repeat the last key, and are left out of its peers.
    const Key key = own.keys[lesser(i, own.count - 1)];
    const bool is_key = i < own.count && !own.is_padding(key);
    uint32_t peers = __ballot_sync(kWholeWarp, is_key);
    peers &= __match_any_sync(kWholeWarp, key.low);
    peers &= __match_any_sync(kWholeWarp, key.high);
    const int leader = is_key ? first_lane(peers) : warp_lane();
    int slot = is_key && leader == warp_lane() ? own.batch().add(i, __popc(peers)) : -1;
    slot = __shfl_sync(kWholeWarp, slot, leader);
    if (i < own.count) own.part(kFirsts)[i] = slot;
  });
}

// Turns each slot into the key's first position, at which the key is then looked for.
inline JAXKV_INLINE void find_distinct(const Arguments& arguments) {
  const Planner own{Own(arguments)};
  own.for_each_key([&](int i) JAXKV_INLINE {
    bool is_first = false, is_missing = false;
    if (i < own.count) {
      const int slot = own.part(kFirsts)[i];
      const Batch::Slot listed = slot < 0 ? Batch::Slot{i + 1, 0} : own.batch().slots[slot];
      is_first = slot >= 0 && listed.first == i + 1;
      const int32_t entry = is_first ? own.find(own.keys[i]) : 0;
      is_missing = is_first && !entry && own.arguments.operand<bool>(kOwnOperands)[i];
      own.part(kFirsts)[i] = listed.first - 1;
      own.part(kRows)[i] = entry ? own.row_of(entry) : -1;
      own.part(kCounts)[i] = entry ? own.count_with(entry, listed.times) : is_first * listed.times;
    }
    own.of_keys(kDistinct).set(i, is_first);
    own.of_keys(kMissing).set(i, is_missing);
  });
}

// Ranks the missing keys. If some must evict, it scores a sample and counts the first digits.
inline JAXKV_INLINE void rank_missing(const Arguments& arguments) {
  const Planner own{Own(arguments)};
  const Eviction eviction = Eviction(own.numbers[kEviction]);
  const int missing = own.of_keys(kMissing).total();
  if (!missing) return;
  own.for_each_key([&](int i) JAXKV_INLINE {
    const int rank = own.of_keys(kMissing).before(i);
    if (i < own.count) own.part(kRanks)[i] = rank;
  });
  const int unused = lesser(missing, own.capacity() - own.size);
  const int needed = eviction == kNever ? 0 : missing - unused;
  const int samples = needed ? own.samples_for(needed, own.of_keys(kDistinct).total()) : 0;
  if (own.is_first_thread()) {
    own.summary().missing = missing, own.summary().unused = unused;
    own.summary().samples = samples;
  }
  if (!samples) return;
  const Sample sample(own, samples);
  own.for_each(samples, [&](int i) JAXKV_INLINE {
    const int32_t entry = own.entry_of(sample.row(lesser(i, samples - 1)));
    const bool is_absent = i < samples && !own.batch().has(own.key_at(entry));
    const uint64_t score = own.score_at(entry, eviction);
    if (is_absent) own.part<uint64_t>(kScores)[i] = score;
    own.of_samples(kAbsent).set(i, is_absent);
    own.histogram(0).add(is_absent ? int(score >> (64 - Histogram::kBits)) : -1);
  });
}

// Counts a further digit of the scores that start as the last victim's does.
template <int kDigit>
inline JAXKV_INLINE void count_digit(const Arguments& arguments) {
  const Planner own{Own(arguments)};
  Summary& summary = own.summary();
  if (!summary.samples) return;
  const int evicted = lesser(summary.missing - summary.unused, own.of_samples(kAbsent).total());
  if (!evicted) return;
  Cut cut = {0, 0, evicted - 1};
  if constexpr (kDigit > 1) cut = summary.cuts[kDigit - 2];
  if (kDigit == 1 && own.is_first_thread()) summary.evicted = evicted;
  cut = own.extended(cut, kDigit - 1);
  own.for_each(summary.samples, [&](int i) JAXKV_INLINE {
    int digit = -1;
    if (own.is_candidate(i)) {
      const int rest = (kDigits - 1 - kDigit) * Histogram::kBits;
      const uint64_t digits = own.part<uint64_t>(kScores)[i] >> rest;
      if (digits >> Histogram::kBits == cut.digits()) digit = uint16_t(digits);
    }
    own.histogram(kDigit).add(digit);
  });
}

// Flags the scores below the last victim's, and those equal to it.
inline JAXKV_INLINE void compare_scores(const Arguments& arguments) {
  const Planner own{Own(arguments)};
  if (!own.summary().evicted) return;
  const uint64_t limit = own.extended(own.summary().cuts[kDigits - 2], kDigits - 1).digits();
  own.for_each(own.summary().samples, [&](int i) JAXKV_INLINE {
    const bool is_candidate = own.is_candidate(i);
    const uint64_t score = is_candidate ? own.part<uint64_t>(kScores)[i] : 0;
    own.of_samples(kBelow).set(i, is_candidate && score < limit);
    own.of_samples(kTied).set(i, is_candidate && score == limit);
  });
}

// Lists the victims in the order of their rows. Of those that tie, the first are taken.
inline JAXKV_INLINE void list_victims(const Arguments& arguments) {
  const Planner own{Own(arguments)};
  if (!own.summary().evicted) return;
  const int samples = own.summary().samples, ties = own.summary().cuts[kDigits - 1].rank + 1;
  const Flags below = own.of_samples(kBelow), tied = own.of_samples(kTied);
  const Sample sample(own, samples);
  own.for_each(samples, [&](int i) JAXKV_INLINE {
    const int below_before = below.before(i), tied_before = tied.before(i);
    if (below.has(i) || (tied.has(i) && tied_before < ties))
      own.part(kVictims)[below_before + lesser(tied_before, ties)] = sample.row(i);
  });
}

// The further results are the fields of a `Plan`.
inline JAXKV_INLINE void write_plan(const Arguments& arguments) {
  const Planner own{Own(arguments)};
  const auto field = [&](int index) { return own.arguments.result<int32_t>(1 + index); };
  int32_t *rows = field(0), *is_new = field(1), *counts = field(2), *fresh = field(3);
  int32_t* tally = field(4);
  const int unused = own.summary().unused, admitted = unused + own.summary().evicted;
  if (own.is_first_thread())
    tally[0] = admitted, tally[1] = admitted - unused, tally[2] = own.summary().missing - admitted;
  own.for_each_key([&](int i) JAXKV_INLINE {
    if (i >= own.count) return;
    const int first = own.part(kFirsts)[i];
    const int rank = own.of_keys(kMissing).has(first) ? own.part(kRanks)[first] : admitted;
    rows[i] = rank < unused     ? own.size + rank
              : rank < admitted ? own.part(kVictims)[rank - unused]
                                : own.part(kRows)[first];
    is_new[i] = rank < admitted, counts[i] = own.part(kCounts)[i];
    if (rank < admitted && first == i) fresh[rank] = i;
    if (i >= admitted) fresh[i] = own.count;
  });
}

// The launches of a commit. Their results are the words, and scratch in which the new keys are put
// on *lists*, by the low bits of their buckets. The new keys are numbered as in the plan's `fresh`.
template <class Word>
struct Committer : Directory<Word> {
  static constexpr int32_t kLeaving = -1;  // The count of an entry while it is evicted.
  const int32_t *rows, *counts, *fresh;
  bool is_taken;
  int num_lists;
  int32_t *lists, *others;  // The first key of each list, and the next one of each key; or -1.

  JAXKV_INLINE explicit Committer(const Own& arguments)
      : Directory<Word>(arguments, arguments.result<int32_t>(0)),
        rows(arguments.operand<int32_t>(kOwnOperands)),
        counts(arguments.operand<int32_t>(kOwnOperands + 1)),
        fresh(arguments.operand<int32_t>(kOwnOperands + 2)),
        is_taken(*arguments.operand<bool>(kOwnOperands + 3)),
        num_lists(1 << this->numbers[kTableBits]),
        lists(arguments.result<int32_t>(1)),
        others(lists + num_lists) {}

  JAXKV_INLINE bool is_new(int k) const { return k < this->count && fresh[k] < this->count; }
  JAXKV_INLINE bool evicts(int k) const { return rows[fresh[k]] < this->size; }
  JAXKV_INLINE int32_t entry(int k) const { return this->entry_of(rows[fresh[k]]); }
  JAXKV_INLINE int32_t head(int k) const { return this->head_of(hash_of(this->keys[fresh[k]])); }
  JAXKV_INLINE int32_t* list(int k) const { return lists + (head(k) & (num_lists - 1)); }
};

inline JAXKV_INLINE void mark_victims(const Arguments& arguments) {
  const Committer<int32_t> own{Own(arguments)};
  if (!own.is_taken || !own.is_new(0)) return;
  own.for_each(own.num_lists, [&](int k) JAXKV_INLINE {
    if (k < own.num_lists) own.lists[k] = -1;
    if (own.is_new(k) && own.evicts(k)) own.words[own.entry(k) + kCount] = own.kLeaving;
  });
}

// Takes the victims out of their chains, and puts each new key on its list, in any order.
//
// Of a run of victims in a chain, the first one's thread makes the link before it skip them all. No
// other thread writes that link. One that reads it, old or new, still comes to each entry that
// stays.
inline JAXKV_INLINE void unlink_victims(const Arguments& arguments) {
  const Committer<volatile int32_t> own{Own(arguments)};
  if (!own.is_taken) return;
  const auto stays = [&](int32_t entry) { return own.words[entry + kCount] != own.kLeaving; };
  own.for_each_key([&](int k) JAXKV_INLINE {
    if (!own.is_new(k)) return;
    own.others[k] = atomicExch(own.list(k), k);
    const int32_t link = own.evicts(k) ? own.link_of(own.entry(k)) : -1;
    if (link < 0 || (link >= own.entry_of(0) && !stays(link - kNext))) return;
    const int32_t last = own.link_to(own.entry(k) + kNext, stays);
    own.words[link] = last < 0 ? 0 : own.words[last];
  });
}

// Puts the new keys of each bucket at the front of its chain, the latest first, and counts all
// keys.
inline JAXKV_INLINE void link_keys(const Arguments& arguments) {
  const Committer<int32_t> own{Own(arguments)};
  if (!own.is_taken) return;
  own.for_each_key([&](int k) JAXKV_INLINE {
    if (k < own.count) own.set_count(own.rows[k], own.counts[k]);
    if (!own.is_new(k)) return;
    const int32_t entry = own.entry(k), head = own.head(k);
    int earliest = k, previous = -1, latest = k;
    for (int other = *own.list(k); other >= 0; other = own.others[other]) {
      if (other == k || own.head(other) != head) continue;
      earliest = lesser(earliest, other), latest = greater(latest, other);
      if (other < k) previous = greater(previous, other);
    }
    const Key key = own.keys[own.fresh[k]];
    own.words[entry + kLow] = key.low, own.words[entry + kHigh] = key.high;
    if (previous >= 0) own.words[entry + kNext] = own.entry(previous);
    // One thread both reads and writes a head.
    if (k != latest) return;
    own.words[own.entry(earliest) + kNext] = own.words[head];
    own.words[head] = entry;
  });
}

}  // namespace jaxkv
