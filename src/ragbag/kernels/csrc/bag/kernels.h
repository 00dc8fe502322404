#pragma once

#include "base/types.h"

namespace rb {

// In the order of POOLINGS.
enum class Pooling { kSum, kMean, kMax, kNone };

// Consecutive bags of one feature of one request.
struct Segment {
  TableView table;
  Pooling pooling;
  int64_t padding_id;  // -1 for none
  IntView ids;
  int64_t id_count;
  IntView lengths;  // no data: every bag has one id
  int64_t bag_count;
  const float* weights;
  float* out;
  int64_t out_stride;
  bool met_bad_id;  // set by the kernel, which skips ids that are out of range
};

struct BagKernels {
  void (*pool)(Segment* segments, int64_t count);
  // The same bits for a segment of one bag. It leaves off, with no result, once `should_stop` says so.
  void (*pool_long_bag)(Segment& segment, bool (*should_stop)());
  // The sum, or -1 if a length is negative or above `limit`. `all_ones` tells whether each is one.
  int64_t (*sum_lengths)(IntView lengths, int64_t count, int64_t limit, bool* all_ones);
  bool (*all_below)(IntView ids, int64_t count, int64_t rows);
  bool (*all_finite)(const float* values, int64_t count);
};

}  // namespace rb
