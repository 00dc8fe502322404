// Fills a map's arrays. Their bytes depend only on the keys, their order and their rows.
#pragma once

#include "keys/map.h"

namespace rb::keys {

struct Built {
  uint64_t seed = 0;
  int64_t named_rows = 0;
  // The first position whose key came earlier too, and that earlier one. The map is then unusable.
  int64_t first = -1, second = -1;
};

// Writes strings of these sizes into a map's text, and the offset of each into `words`.
void store_strings(const int32_t* sizes, int64_t count, const uint8_t* strings, uint8_t* text,
                   uint64_t* words);

// `words` has the integers, or the strings' offsets. `rows` is null where a key's position is its row.
// `names` has room for every row of the table.
Built build(Map map, Bucket* buckets, uint32_t* names, const uint64_t* words, IntView rows, int64_t count);

}  // namespace rb::keys
