// One request to a graph, in its caller's buffers.
#pragma once

#include <vector>

#include "base/types.h"

namespace rb {

// A plain input, or a ragged one's ids.
struct Argument {
  const void* data;
  int64_t count;
  int item_bytes;  // 1 for bools, 4 for floats, 4 or 8 for integers
  // Of a ragged input. Bag i starts at offsets[i], and there is one more offset than there are bags.
  const int64_t* offsets;
  IntView lengths;  // no data: every bag has one id
  int64_t bags;
  const float* weights;
};

// What a step could not do. Python words it.
struct Fault {
  int64_t step = -1;
  int64_t part = 0;   // which of the step's lookups
  int64_t value = 0;  // the index that was out of range
};

struct Call {
  std::vector<Argument> arguments;
  // 1 for a graph whose rows are not independent, whose whole request counts as a row.
  int64_t rows;
};

struct Result {
  char* data;
  int64_t bytes;
};

struct Job {
  const Call* call;
  std::vector<Result> results;
  Fault fault;
};

// Consecutive rows of one job.
struct Piece {
  Job* job;
  int64_t first, count;
};

}  // namespace rb
