// The digests of texts, as `reference/_texts.py` makes them. Python calls this, and not XLA.
#pragma once

#include <cstdint>

namespace jaxkv {

inline uint64_t mix64(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
  x = (x ^ x >> 27) * 0x94d049bb133111ebu;
  return x ^ x >> 31;
}

inline uint64_t little_endian(const uint8_t* bytes) {
  uint64_t word;
  __builtin_memcpy(&word, bytes, 8);
  return __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? word : __builtin_bswap64(word);
}

// The first 1 to 8 bytes. Nothing is read at or past `end`.
inline uint64_t last_word(const uint8_t* bytes, int64_t size, const uint8_t* end) {
  if (end - bytes >= 8) return little_endian(bytes) & ~uint64_t{0} >> (64 - 8 * size);
  uint64_t word = 0;
  for (int64_t i = 0; i < size; ++i) word |= uint64_t{bytes[i]} << 8 * i;
  return word;
}

// All that Python hands over, as one array of 64-bit numbers. The buffers follow it.
struct Texts {
  uint64_t seed;
  int64_t count, index_bytes, num_buffers;
  uint64_t* digests;
  const void *starts, *lengths, *homes;  // With no `homes`, all texts are in the first buffer.
};

struct Bytes {
  const uint8_t* data;
  int64_t size;
};

template <typename Index>
bool digest_texts(const Texts own, const Bytes* buffers) {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15u;
  constexpr int64_t kReady = 32;  // Words whose keys are made beforehand.
  uint64_t keys[kReady];
  for (int64_t k = 0; k < kReady; ++k) keys[k] = mix64(own.seed + k * kGoldenRatio);
  const auto term = [&](uint64_t word, int64_t k) {
    const bool is_ready = __builtin_expect(k < kReady, 1);
    const uint64_t key = is_ready ? keys[k] : mix64(own.seed + k * kGoldenRatio);
    return mix64(word ^ key) & -uint64_t{word != 0};
  };
  const auto at = [](const void* array, int64_t i) -> int64_t {
    return static_cast<const Index*>(array)[i];
  };
  for (int64_t i = 0; i < own.count; ++i) {
    const int64_t home = own.homes ? at(own.homes, i) : 0, start = at(own.starts, i);
    int64_t left = at(own.lengths, i), k = 1;
    if (home < 0 || home >= own.num_buffers || start < 0 || left < 0) return false;
    const Bytes buffer = buffers[home];
    if (left > buffer.size - start) return false;
    const uint8_t* bytes = buffer.data + start;
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(bytes) + 1024));
    uint64_t digest = keys[0];
    for (; left > 8; left -= 8, bytes += 8) digest += term(little_endian(bytes), k++);
    if (left) digest += term(last_word(bytes, left, buffer.data + buffer.size), k);
    own.digests[i] = digest;
  }
  return true;
}

}  // namespace jaxkv

// Returns 0 if a text does not lie within its buffer.
extern "C" int jaxkv_digest_texts(const void* arguments) {
  using namespace jaxkv;
  const Texts* own = static_cast<const Texts*>(arguments);
  const Bytes* buffers = reinterpret_cast<const Bytes*>(own + 1);
  return own->index_bytes == 4 ? digest_texts<int32_t>(*own, buffers)
                               : digest_texts<int64_t>(*own, buffers);
}
