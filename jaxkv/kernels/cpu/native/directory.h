// Finding and changing the rows of keys. In `reference`, `_slots.py` describes the words, and
// `_directory.py` does the same in XLA. Each loop prefetches the memory that the next one reads.
#pragma once

#include "kernel.h"
#include "slots.h"

namespace jaxkv {

// Operands: numbers, the keys, the words, and the number of rows in use with the clock.
struct Directory : Slots<int32_t> {
  const Key* keys;
  int32_t count;

  Directory(const Share& share, int32_t* words)
      : Slots(share.operands[kNumbers].as<uint32_t>(), words, share.operands[3].as<int32_t>()),
        keys(share.operands[kIds].as<Key>()),
        count(static_cast<int32_t>(share.operands[kIds].length)) {}

  void fetch(int32_t word) const { __builtin_prefetch(words + word); }
  void fetch_entry(int32_t entry) const { fetch(entry), fetch(entry + kFields - 1); }
};

// The distinct keys of a batch. A slot holds the position of a key's first listing, plus one.
struct Batch {
  const Key* keys;
  int32_t* slots;
  int shift;

  int32_t& slot_of(Key key, uint32_t hash) const {
    uint32_t slot = hash >> shift;
    while (has_another(slots[slot], key)) slot = (slot + 1) & (~0u >> shift);
    return slots[slot];
  }

  // One test for "taken, and by another key", which is rarely true. Two would mispredict.
  bool has_another(int32_t held, Key key) const {
    const int32_t is_taken = -held >> 31;
    const Key other = keys[held + is_taken];
    return (is_taken & ((other.low ^ key.low) | (other.high ^ key.high))) != 0;
  }
};

// The value that sorting would put at `rank`. It reorders the values.
inline uint64_t select(uint64_t* values, int64_t count, int64_t rank) {
  for (uint32_t turn = 1;; ++turn) {
    const uint64_t pivot = values[mix(turn) % count];
    int64_t below = 0, equal = 0, kept = 0;
    for (int64_t i = 0; i < count; ++i) below += values[i] < pivot, equal += values[i] == pivot;
    if (below <= rank && rank < below + equal) return pivot;
    const bool is_below = rank < below;
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t value = values[kept] = values[i];
      kept += is_below ? value < pivot : value > pivot;
    }
    rank -= is_below ? 0 : below + equal, count = kept;
  }
}

// A score that probably somewhat more than `needed` of the `scores` do not exceed.
inline uint64_t likely_bound(const uint64_t* scores, int32_t count, int32_t needed) {
  constexpr int32_t kProbes = 64, kSpare = 4;
  const int64_t rank = int64_t{needed} * kProbes * 3 / 2 / count + kSpare;
  if (count < kProbes || rank >= kProbes) return ~uint64_t{0};
  uint64_t probes[kProbes];
  for (int32_t i = 0; i < kProbes; ++i) probes[i] = scores[int64_t{i} * count / kProbes];
  return select(probes, kProbes, rank);
}

// Lists the rows of up to `needed` of a sample's least used keys, and returns how many.
template <Eviction kEviction>
int32_t choose_victims(const Directory& own, const Batch& batch, int32_t needed, int32_t distinct,
                       int32_t* victims, uint64_t* scores) {
  const int32_t count = own.samples_for(needed, distinct);
  if (!count) return 0;
  const Sample sample(own, count);
  for (int32_t i = 0; i < count; ++i) victims[i] = sample.row(i);
  constexpr int32_t kAhead = 48;
  uint64_t* sampled = scores + count;
  for (int32_t i = 0; i < count; ++i) {
    if (i + kAhead < count) own.fetch_entry(own.entry_of(victims[i + kAhead]));
    sampled[i] = own.score_at(own.entry_of(victims[i]), kEviction);
  }
  // Only the rows under a bound are looked for in the batch, unless too few of those are absent.
  int32_t absent = 0, chosen = 0;
  uint64_t bound = likely_bound(sampled, count, needed);
  for (int64_t most_ties = 2 * int64_t{needed} + 16;; bound = ~uint64_t{0}, most_ties = count) {
    int32_t low = absent = 0;
    for (int32_t i = 0; i < count; ++i) {
      const bool is_tied = (sampled[i] == bound) & (most_ties > 0);
      victims[low] = victims[i], scores[low] = sampled[i];
      low += (sampled[i] < bound) | is_tied, most_ties -= is_tied;
    }
    for (int32_t i = 0; i < low; ++i) {
      const Key key = own.key_at(own.entry_of(victims[i]));
      victims[absent] = victims[i], scores[absent] = scores[i];
      absent += !batch.slot_of(key, hash_of(key));
    }
    if (absent >= needed || low == count) break;
    for (int32_t i = 0; i < count; ++i) victims[i] = sample.row(i);
  }
  if (absent <= needed) return absent;
  for (int32_t i = 0; i < absent; ++i) sampled[i] = scores[i];
  const uint64_t limit = select(sampled, absent, needed - 1);
  int32_t ties = needed;
  for (int32_t i = 0; i < absent; ++i) ties -= scores[i] < limit;
  for (int32_t i = 0; i < absent; ++i) {
    const bool is_tied = (scores[i] == limit) & (ties > 0);
    victims[chosen] = victims[i], chosen += (scores[i] < limit) | is_tied, ties -= is_tied;
  }
  return chosen;
}

// A further operand says which keys may get a row. The results are those of a `Plan`, then scratch.
template <Eviction kEviction>
void plan(const Share& share) {
  const Directory own(share, share.operands[2].as<int32_t>());
  const bool* is_wanted = share.operands[4].as<bool>();
  int32_t *rows = share.results[0].as<int32_t>(), *is_new = share.results[1].as<int32_t>();
  int32_t *counts = share.results[2].as<int32_t>(), *fresh = share.results[3].as<int32_t>();
  int32_t *tally = share.results[4].as<int32_t>(), *firsts = share.results[5].as<int32_t>();
  int32_t *searching = firsts + own.count, *links = searching + own.count;
  const int64_t num_slots = share.results[6].length;
  const Batch batch{own.keys, share.results[6].as<int32_t>(), __builtin_clz(num_slots) + 1};

  for (int64_t slot = 0; slot < num_slots; ++slot) batch.slots[slot] = 0;
  for (int32_t i = 0; i < own.count; ++i) rows[i] = -1, is_new[i] = counts[i] = 0;
  for (int32_t i = 0; i < own.count; ++i) fresh[i] = hash_of(own.keys[i]);  // As vectors.
  int32_t distinct = 0;
  for (int32_t i = 0; i < own.count; ++i) {
    firsts[i] = i;
    if (own.is_padding(own.keys[i])) continue;
    const uint32_t hash = fresh[i];
    int32_t& slot = batch.slot_of(own.keys[i], hash);
    searching[distinct] = i, links[distinct] = own.head_of(hash);
    own.fetch(links[distinct]);
    const int32_t is_first = !slot;
    distinct += is_first, slot |= -is_first & (i + 1);
    ++counts[firsts[i] = slot - 1];
  }
  const auto found = [&](int32_t i, int32_t entry) {
    rows[i] = own.row_of(entry), counts[i] = own.count_with(entry, counts[i]);
  };
  // All chains advance together, which hides memory latency. Few are longer than these rounds.
  constexpr int kRounds = 8;
  int32_t left = distinct;
  for (int32_t k = 0; k < distinct; ++k) own.fetch_entry(links[k] = own.entry_at(links[k]));
  for (int32_t round = 0, kept; left && round < kRounds; ++round, left = kept) {
    kept = 0;
    for (int32_t k = 0; k < left; ++k) {
      const int32_t i = searching[k], entry = links[k];
      if (!entry) continue;
      if (own.key_at(entry) == own.keys[i]) {
        found(i, entry);
      } else {
        searching[kept] = i, own.fetch_entry(links[kept++] = own.entry_at(entry + kNext));
      }
    }
  }
  for (int32_t k = 0; k < left; ++k) {
    if (const int32_t entry = own.find(own.keys[searching[k]])) found(searching[k], entry);
  }

  int32_t missing = 0, evicted = 0, *victims = share.results[7].as<int32_t>();
  for (int32_t i = 0; i < own.count; ++i) {
    fresh[missing] = i, missing += (counts[i] != 0) & (rows[i] < 0) & is_wanted[i];
  }
  const int32_t room = own.capacity() - own.size, unused = missing < room ? missing : room;
  if (kEviction != kNever && missing > unused) {
    uint64_t* scores = share.results[8].as<uint64_t>();
    evicted = choose_victims<kEviction>(own, batch, missing - unused, distinct, victims, scores);
  }
  for (int32_t k = 0; k < unused + evicted; ++k) {
    rows[fresh[k]] = k < unused ? own.size + k : victims[k - unused], is_new[fresh[k]] = 1;
  }
  for (int32_t k = unused + evicted; k < own.count; ++k) fresh[k] = own.count;
  for (int32_t i = 0; i < own.count; ++i) rows[i] = rows[firsts[i]], is_new[i] = is_new[firsts[i]];
  tally[0] = unused + evicted, tally[1] = evicted, tally[2] = missing - tally[0];
}

// Leaves its results as they are in memory.
inline void leave_blank(const Share&) {}

// Further operands: a plan's rows, counts and fresh positions, and whether to do anything at all.
inline void commit(const Share& share) {
  const Directory own(share, share.results[0].as<int32_t>());
  const int32_t *rows = share.operands[4].as<int32_t>(), *counts = share.operands[5].as<int32_t>();
  const int32_t* fresh = share.operands[6].as<int32_t>();
  if (!*share.operands[7].as<bool>()) return;
  int32_t admitted = 0, *words = own.words;
  for (; admitted < own.count && fresh[admitted] < own.count; ++admitted) {
    own.fetch_entry(own.entry_of(rows[fresh[admitted]]));
    own.fetch(own.head_of(hash_of(own.keys[fresh[admitted]])));
  }
  for (int32_t k = 0; k < admitted; ++k) {
    own.fetch(own.head_of(hash_of(own.key_at(own.entry_of(rows[fresh[k]])))));
  }
  for (int32_t k = 0; k < admitted; ++k) {
    const Key key = own.keys[fresh[k]];
    const int32_t row = rows[fresh[k]], entry = own.entry_of(row), head = own.head_of(hash_of(key));
    if (row < own.size) {
      const int32_t link = own.link_of(entry);
      if (link >= 0) words[link] = words[entry + kNext];
    }
    words[entry + kLow] = key.low, words[entry + kHigh] = key.high;
    words[entry + kNext] = words[head], words[head] = entry;
  }
  // Which keys have a count cannot be predicted, so those of a block are listed first.
  constexpr int32_t kBlock = 256;
  for (int32_t start = 0; start < own.count; start += kBlock) {
    int32_t listed[kBlock], number = 0;
    for (int32_t i = start; i < own.count && i < start + kBlock; ++i) {
      listed[number] = i, number += counts[i] != 0;
    }
    for (int32_t k = 0; k < number; ++k) own.set_count(rows[listed[k]], counts[listed[k]]);
  }
}

}  // namespace jaxkv
