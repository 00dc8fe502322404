// An exact map from keys to rows, in three arrays that are used where they lie.
//
// buckets  One cache line each. A key lies in the bucket that its hash names, or if that was full, in one of
//          the next kMaxProbes. Most keys therefore cost one cache miss.
// names    For each row that has a key, in the order of the rows: the uint32 number of its first key's slot.
// text     For strings: each as a uint16 size and its bytes. A slot then holds 24 bits of the string's hash
//          above its 40-bit offset here.
//
// The arrays may come from a hostile file, so whatever is read from them is checked before it is used.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "base/types.h"

namespace rb::keys {

constexpr int kSlots = 5;
constexpr int kMaxProbes = 128;
constexpr int kOffsetBits = 40;
constexpr uint64_t kOffsetMask = (uint64_t{1} << kOffsetBits) - 1;

// In the order of KEY_KINDS.
enum class Kind { kInt64, kUint64, kString };

struct __attribute__((packed, may_alias)) Bucket {
  uint64_t keys[kSlots];
  uint32_t rows[kSlots];  // one more than the row, or zero in an empty slot
  uint32_t spilled;       // the spill_bit of every key that found this bucket full

  RB_INLINE int64_t row(size_t slot) const { return int64_t{rows[slot]} - 1; }

  // The first slot whose word fits, or else the last. It has no branch, since none could be predicted.
  template <class Fits>
  RB_INLINE size_t first_slot(const Fits& fits) const {
    size_t slot = kSlots - 1;
    RB_UNROLL for (int s = kSlots - 2; s >= 0; --s) {
      slot = fits(keys[s]) ? s : slot;
      asm("" : "+r"(slot));  // or the compiler makes branches of it
    }
    return slot;
  }

  // -1 if the integer is not here.
  RB_INLINE int64_t row_of(uint64_t key) const {
    const size_t slot = first_slot([key](uint64_t word) { return word == key; });
    return keys[slot] == key ? row(slot) : -1;
  }
};
static_assert(sizeof(Bucket) == kCacheLine);

// A permutation in which every bit of the result depends on every bit of `x`: SplitMix64's finalizer.
RB_INLINE uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

RB_INLINE uint64_t hash_number(uint64_t key, uint64_t seed) { return mix(key ^ seed); }

RB_INLINE uint64_t hash_text(std::string_view key, uint64_t seed) {
  const char* data = key.data();
  const size_t size = key.size();
  uint64_t hash = mix(seed + size), last = 0;
  if (size >= 8) {
    for (size_t i = 0; i + 8 < size; i += 8) hash = mix(hash ^ read_unaligned<uint64_t>(data + i));
    last = read_unaligned<uint64_t>(data + size - 8);
  } else {
    for (size_t i = 0; i < size; ++i) last = last << 8 | static_cast<uint8_t>(data[i]);
  }
  return mix(hash ^ last);
}

// The bucket comes from a hash's high bits, and these two from its low ones.
RB_INLINE uint32_t spill_bit(uint64_t hash) { return uint32_t{1} << (hash & 31); }
RB_INLINE uint64_t fingerprint(uint64_t hash) { return hash >> 5 << kOffsetBits; }

struct Map {
  Kind kind;
  uint64_t seed;
  int64_t table_rows;
  const Bucket* buckets;
  int64_t bucket_count;
  const uint8_t* names;
  int64_t named_rows;
  const uint8_t* text;
  int64_t text_size;

  RB_INLINE const Bucket* home(uint64_t hash) const {
    return buckets + static_cast<uint64_t>(static_cast<__uint128_t>(hash) * bucket_count >> 64);
  }
  RB_INLINE const Bucket* after(const Bucket* bucket) const {
    return bucket + 1 == buckets + bucket_count ? buckets : bucket + 1;
  }
  RB_INLINE bool is_row(int64_t row) const {
    return static_cast<uint64_t>(row) < static_cast<uint64_t>(table_rows);
  }

  // The string that a slot's word points to.
  RB_INLINE std::optional<std::string_view> string_at(uint64_t word) const {
    const int64_t start = (word & kOffsetMask) + sizeof(uint16_t);
    if (start > text_size) return std::nullopt;
    const int64_t size = read_unaligned<uint16_t>(text + start - sizeof(uint16_t));
    if (start + size > text_size) return std::nullopt;
    return std::string_view(reinterpret_cast<const char*>(text) + start, size);
  }

  // Each of these gives -1 if there is none.
  int64_t row_of_slot(int64_t slot) const;
  int64_t slot_of_name(int64_t index) const;
  int64_t slot_of_row(int64_t row) const;
  int64_t row_of_number(uint64_t key) const;
  int64_t row_of_text(std::string_view key, uint64_t hash) const;

  uint64_t word_of_slot(int64_t slot) const { return buckets[slot / kSlots].keys[slot % kSlots]; }
};

}  // namespace rb::keys
