// The digests of texts, as `reference/_texts.py` makes them. Python calls this, and not XLA.
#pragma once

#include <cstdint>

namespace jaxkv {

inline uint64_t mix64(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
  x = (x ^ x >> 27) * 0x94d049bb133111ebu;
  return x ^ x >> 31;
}

// The first `size` of up to 8 bytes, little-endian. Nothing is read at or past `end`.
inline uint64_t word_at(const uint8_t* bytes, int64_t size, const uint8_t* end) {
  uint64_t word = 0;
  if (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && end - bytes >= 8) {
    __builtin_memcpy(&word, bytes, 8);
    return size < 8 ? word & ~(~uint64_t{0} << 8 * size) : word;
  }
  for (int64_t i = 0; i < size && i < 8; ++i) word |= uint64_t{bytes[i]} << 8 * i;
  return word;
}

struct Bytes {
  const uint8_t* data;
  int64_t size;
};

}  // namespace jaxkv

// Returns false if a text does not lie within its buffer. With no `homes`, all are in the first.
extern "C" bool jaxkv_digest_texts(const jaxkv::Bytes* buffers, int64_t num_buffers,
                                   const int64_t* homes, const int64_t* starts,
                                   const int64_t* lengths, int64_t count, uint64_t seed,
                                   uint64_t* digests) {
  using namespace jaxkv;
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15u;
  constexpr int64_t kReady = 16;  // Words whose keys are made beforehand.
  uint64_t keys[kReady];
  for (int64_t k = 0; k < kReady; ++k) keys[k] = mix64(seed + k * kGoldenRatio);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t home = homes ? homes[i] : 0, start = starts[i], length = lengths[i];
    if (home < 0 || home >= num_buffers || start < 0 || length < 0) return false;
    const Bytes buffer = buffers[home];
    if (length > buffer.size - start) return false;
    uint64_t digest = keys[0];
    for (int64_t done = 0, k = 1; done < length; done += 8, ++k) {
      const uint64_t word =
          word_at(buffer.data + start + done, length - done, buffer.data + buffer.size);
      if (word) digest += mix64(word ^ (k < kReady ? keys[k] : mix64(seed + k * kGoldenRatio)));
    }
    digests[i] = digest;
  }
  return true;
}
