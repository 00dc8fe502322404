#include "keys/map.h"

namespace rb::keys {
namespace {

template <class IsKey>
int64_t probe(const Map& map, uint64_t hash, const IsKey& is_key) {
  const Bucket* bucket = map.home(hash);
  for (int probes = 0; probes < kMaxProbes; ++probes, bucket = map.after(bucket)) {
    for (int s = 0; s < kSlots; ++s) {
      const int64_t row = bucket->row(s);
      if (is_key(bucket->keys[s]) && map.is_row(row)) return row;
    }
    if (!(bucket->spilled & spill_bit(hash))) break;
  }
  return -1;
}

}  // namespace

int64_t Map::row_of_slot(int64_t slot) const {
  if (slot < 0 || slot >= bucket_count * kSlots) return -1;
  const int64_t row = buckets[slot / kSlots].row(slot % kSlots);
  return is_row(row) ? row : -1;
}

int64_t Map::slot_of_name(int64_t index) const {
  return read_unaligned<uint32_t>(names + index * sizeof(uint32_t));
}

int64_t Map::slot_of_row(int64_t row) const {
  if (!is_row(row)) return -1;
  // A row's name lies no further before its own number than there are rows without a key.
  int64_t low = larger<int64_t>(0, row - (table_rows - named_rows)), high = lesser(row + 1, named_rows);
  while (low < high) {
    const int64_t middle = (low + high) / 2, slot = slot_of_name(middle), found = row_of_slot(slot);
    if (found == row) return slot;
    if (found < row) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return -1;
}

int64_t Map::row_of_number(uint64_t key) const {
  return probe(*this, hash_number(key, seed), [key](uint64_t word) { return word == key; });
}

int64_t Map::row_of_text(std::string_view key, uint64_t hash) const {
  return probe(*this, hash, [&](uint64_t word) {
    return (word & ~kOffsetMask) == fingerprint(hash) && string_at(word) == key;
  });
}

}  // namespace rb::keys
