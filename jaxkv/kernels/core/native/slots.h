// Reading a directory's words, which `reference/_slots.py` describes, on any platform.
//
// The including file defines the integer types and `JAXKV_INLINE`.
#pragma once

namespace jaxkv {

// `Slots.numbers`, which is how the numbers of a directory's kernels start.
enum SlotsNumber {
  kCapacity,
  kBuckets,
  kPaddingLow,
  kPaddingHigh,
  kSamplesPerKey,
  kLeastSamples,
  kSlotsNumbers
};
enum Field { kLow, kHigh, kNext, kSeen, kCount, kFields };
enum Eviction { kNever, kLeastRecent, kLeastFrequent };

struct Key {
  uint32_t low, high;
  bool operator==(const Key& other) const { return low == other.low && high == other.high; }
};

inline JAXKV_INLINE uint32_t mix(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

inline JAXKV_INLINE uint32_t hash_of(Key key) { return mix(key.low ^ mix(key.high + 0x9e3779b9u)); }

// Users can change the words and the totals, so no link is trusted: one that leads to no entry ends
// its chain. `Word` is volatile where other threads change links meanwhile.
template <class Word>
struct Slots {
  const uint32_t* numbers;
  Word* words;
  int32_t size, clock;

  Slots(const uint32_t* numbers, Word* words, const int32_t* totals)
      : numbers(numbers), words(words), size(totals[0]), clock(totals[1]) {
    size = size < 0 ? 0 : size < capacity() ? size : capacity();
  }

  int32_t capacity() const { return numbers[kCapacity]; }
  bool is_padding(Key key) const { return key == Key{numbers[kPaddingLow], numbers[kPaddingHigh]}; }
  int32_t head_of(uint32_t hash) const { return hash & (numbers[kBuckets] - 1); }
  int32_t entry_of(int32_t row) const { return numbers[kBuckets] + row * kFields; }
  int32_t row_of(int32_t entry) const { return (entry - numbers[kBuckets]) / kFields; }
  Key key_at(int32_t entry) const {
    return {uint32_t(words[entry + kLow]), uint32_t(words[entry + kHigh])};
  }

  int32_t entry_at(int32_t link) const {
    const int32_t entry = words[link];
    return uint32_t(entry) - numbers[kBuckets] <= (numbers[kCapacity] - 1) * kFields ? entry : 0;
  }

  // The first link, from `link` on, whose entry `is_wanted`; or -1. Brent's test ends a cycle.
  template <class Test>
  int32_t link_to(int32_t link, Test is_wanted) const {
    for (uint32_t turn = 1, mark = 0;; ++turn) {
      const int32_t entry = entry_at(link);
      if (!entry || uint32_t(entry) == mark) return -1;
      if (is_wanted(entry)) return link;
      if (!(turn & (turn - 1))) mark = entry;
      link = entry + kNext;
    }
  }

  // The entry of a key, or 0.
  int32_t find(Key key) const {
    const auto has_key = [&](int32_t entry) { return key_at(entry) == key; };
    const int32_t link = link_to(head_of(hash_of(key)), has_key);
    return link < 0 ? 0 : words[link];
  }

  // The link that leads to an entry, or -1.
  int32_t link_of(int32_t entry) const {
    return link_to(head_of(hash_of(key_at(entry))), [&](int32_t other) { return other == entry; });
  }

  // How often an entry's key has been seen, with so many more `times`.
  int32_t count_with(int32_t entry, int32_t times) const {
    const int32_t before = words[entry + kCount], room = 0x7fffffff - times;
    return times + (before < room ? before : room);
  }

  // The keys with the least scores are evicted.
  uint64_t score_at(int32_t entry, Eviction eviction) const {
    const uint64_t seen = uint32_t(words[entry + kSeen]), times = uint32_t(words[entry + kCount]);
    return eviction == kLeastRecent ? seen << 32 | times : times << 32 | seen;
  }

  // Records a plan's count for a row. A negative one makes its key as good as unseen.
  void set_count(int32_t row, int32_t count) const {
    if (!count || row < 0) return;
    words[entry_of(row) + kSeen] = count > 0 ? clock : 0;
    words[entry_of(row) + kCount] = count > 0 ? count : 0;
  }

  // How many rows to sample for `needed` victims. Those of a batch's `distinct` keys cannot serve.
  int32_t samples_for(int32_t needed, int32_t distinct) const {
    int64_t wanted = int64_t{needed} * numbers[kSamplesPerKey] + numbers[kLeastSamples];
    if (wanted < needed + distinct) wanted = needed + distinct;
    return wanted < size ? static_cast<int32_t>(wanted) : size;
  }
};

// One row from each of `count` equal ranges of the rows in use. There is at least one range.
struct Sample {
  uint32_t gap, longer, salt;

  template <class Word>
  Sample(const Slots<Word>& own, int32_t count)
      : gap(own.size / count), longer(own.size % count), salt(mix(own.clock)) {}

  int32_t row(uint32_t i) const {
    return i * gap + (i < longer ? i : longer) + mix(i + salt) % (gap + (i < longer));
  }
};

}  // namespace jaxkv
