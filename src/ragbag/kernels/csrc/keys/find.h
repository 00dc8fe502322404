// Turns the keys of a request into rows.
#pragma once

#include <vector>

#include "keys/map.h"

namespace rb::keys {

// As in core/keys.py.
constexpr int32_t kSigned = -1, kUnsigned = -2;

// A plain array of integers, or a RawKeys.
struct Keys {
  int64_t count;
  const int32_t* forms;  // null if all have `form`
  int32_t form;
  IntView numbers;
  int64_t number_count;
  const char* text;
  int64_t text_size;
};

// How one feature's keys are read.
struct Reading {
  const Map* map;       // null for a table without keys, whose ids are copied
  int64_t unknown_row;  // what an unknown key becomes
  bool refuses_unknown;
};

struct Found {
  static constexpr int64_t kNone = INT64_MAX;

  // False if the arrays do not fit together. The rest then means nothing.
  bool valid = true;
  int64_t unknown = 0;
  // The first position of an unknown key that is refused, or of a key that a table without keys was sent.
  int64_t refused = kNone;
};

// Feature f has the keys from ends[f - 1] up to ends[f].
Found find_rows(const std::vector<Reading>& readings, const std::vector<int64_t>& ends, const Keys& keys,
                int64_t* rows, int threads);

}  // namespace rb::keys
