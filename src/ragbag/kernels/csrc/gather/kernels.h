// The inner loops of gather and of the grouped operators. All strides are in bytes.
//
// A kernel checks each index as it reads it, so it stays inside its arrays even if they change under it.
#pragma once

#include "base/types.h"

namespace rb {

// One axis of a gather's result.
struct Axis {
  int64_t size, source_stride, index_stride;
};

// A 2-D piece of a gather, with a contiguous result.
struct Plane {
  const uint8_t* source;
  const uint8_t* index;
  uint8_t* out;
  Axis lines, columns;
  // The source's axis that the index selects along.
  int64_t choices, choice_stride;
  int item_bytes;
  bool wide_index;
};

// out[i] = array[ids[i]] to select, and out[ids[i]] += updates[i] to add.
struct RowMoves {
  const uint8_t* from;
  int64_t from_stride;
  uint8_t* out;
  IntView ids;
  int64_t count, rows, row_bytes;
};

// Integers wrap, so their sign does not matter.
enum class Addend { kInt8, kInt16, kInt32, kInt64, kFloat, kDouble };

// These return false for an index out of range, and `rows` also for one that does not repeat.
using PlaneKernel = bool (*)(const Plane&);
using RowKernel = bool (*)(const RowMoves&);

struct GatherKernels {
  int lanes;
  PlaneKernel sparse, dense, rows;
};

struct GroupKernels {
  RowKernel (*select_for)(int64_t row_bytes);
  RowKernel (*add_for)(int64_t row_bytes, Addend addend);
};

// Whether `dense` has a vector loop for such a plane.
RB_INLINE constexpr bool dense_is_vectorized(int item_bytes, const Axis& columns, bool wide_index) {
  return item_bytes == 4 && columns.index_stride == (wide_index ? 8 : 4) &&
         (columns.source_stride == 0 || columns.source_stride == 4);
}

}  // namespace rb
