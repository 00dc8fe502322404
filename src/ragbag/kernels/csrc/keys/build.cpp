#include "keys/build.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "base/watch.h"

namespace rb::keys {
namespace {

constexpr int64_t kKeysBetweenChecks = 1 << 16;
constexpr int kAhead = 32;
constexpr int kAttempts = 16;
constexpr uint32_t kUnnamed = UINT32_MAX;

class Builder {
 public:
  Builder(const Map& map, Bucket* buckets, const uint64_t* words)
      : map_(map), buckets_(buckets), words_(words), strings_(map.kind == Kind::kString) {}

  uint64_t hash(int64_t i) const {
    return strings_ ? hash_text(*map_.string_at(words_[i]), map_.seed) : hash_number(words_[i], map_.seed);
  }

  bool same(uint64_t a, uint64_t b) const {
    return strings_ ? map_.string_at(a) == map_.string_at(b) : a == b;
  }

  static constexpr int64_t kCrowded = -1, kDuplicate = -2;

  // The key's slot, or one of the two above.
  int64_t insert(int64_t i, uint64_t hash, int64_t row) {
    const uint64_t word = strings_ ? words_[i] | fingerprint(hash) : words_[i];
    const uint64_t compared = strings_ ? ~kOffsetMask : ~uint64_t{0};
    int64_t index = map_.home(hash) - map_.buckets;
    for (int probe = 0; probe < kMaxProbes; ++probe) {
      Bucket& bucket = buckets_[index];
      int used = 0;
      for (int s = 0; s < kSlots; ++s) {
        used += bucket.rows[s] != 0;
        if (RB_UNLIKELY(!((bucket.keys[s] ^ word) & compared)) && bucket.rows[s] &&
            same(bucket.keys[s], word))
          return kDuplicate;
      }
      if (used < kSlots) {
        bucket.keys[used] = word;
        bucket.rows[used] = row + 1;
        return index * kSlots + used;
      }
      bucket.spilled |= spill_bit(hash);
      index = map_.after(&bucket) - map_.buckets;
    }
    return kCrowded;
  }

 private:
  const Map& map_;
  Bucket* buckets_;
  const uint64_t* words_;
  bool strings_;
};

}  // namespace

void store_strings(const int32_t* sizes, int64_t count, const uint8_t* strings, uint8_t* text,
                   uint64_t* words) {
  uint64_t offset = 0;
  for (int64_t i = 0; i < count; ++i) {
    words[i] = offset;
    write_unaligned<uint16_t>(text + offset, sizes[i]);
    std::copy_n(strings, sizes[i], text + offset + sizeof(uint16_t));
    strings += sizes[i];
    offset += sizeof(uint16_t) + sizes[i];
  }
}

Built build(Map map, Bucket* buckets, uint32_t* names, const uint64_t* words, IntView rows, int64_t count) {
  Builder builder(map, buckets, words);
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    std::memset(buckets, 0, map.bucket_count * sizeof(Bucket));
    std::fill_n(names, map.table_rows, kUnnamed);
    uint64_t hashes[kAhead];
    int64_t slot = 0, i = -kAhead;
    for (; i < count; ++i) {
      uint64_t& hash = hashes[(i + kAhead) % kAhead];
      if (i >= 0) {
        if (i % kKeysBetweenChecks == 0) check_stop();
        const int64_t row = rows.data ? rows[i] : i;
        if (!map.is_row(row)) throw std::invalid_argument("a key's row is out of range");
        if ((slot = builder.insert(i, hash, row)) < 0) break;
        if (names[row] == kUnnamed) names[row] = slot;
      }
      if (i + kAhead < count) __builtin_prefetch(map.home(hash = builder.hash(i + kAhead)), 1);
    }
    if (slot >= 0) return {map.seed, std::remove(names, names + map.table_rows, kUnnamed) - names};
    if (slot == Builder::kDuplicate) {
      int64_t first = 0;
      while (first < i && !builder.same(words[first], words[i])) ++first;
      return {0, 0, first, i};
    }
    // Someone chose keys that crowd under this seed. The next depends on every key, so they cannot aim at it.
    uint64_t digest = attempt;
    for (int64_t k = 0; k < count; ++k) digest = mix(digest + builder.hash(k));
    map.seed = digest >> 11;  // exact in any JSON reader
  }
  throw std::runtime_error("the keys crowd together under every seed");
}

}  // namespace rb::keys
