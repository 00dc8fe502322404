// Runs each segment on the kernel for its format, pooling and width.
#include "bag/pool.h"

namespace rb::RB_ISA {
namespace {

// Rows of one vector are so little work that branching on their width would show. Only plain sums get a
// kernel for each range of widths, which keeps the build short.
template <Format kFormat, int kLeastLanes = kLanes>
void sum_one_vector(Segment& segment) {
  if constexpr (kLeastLanes > 1) {
    if (segment.table.dim < kLeastLanes) return sum_one_vector<kFormat, kLeastLanes / 2>(segment);
  }
  pool_segment<kFormat, Reduce::kSum, 1, false, kLeastLanes>(segment);
}

template <Format kFormat, Reduce kReduce, int kVectors = 1>
void pool_by_width(Segment& segment) {
  if constexpr (kVectors > kNarrowVectors) {
    pool_segment<kFormat, kReduce, kWide>(segment);
  } else if (segment.table.dim <= kVectors * kLanes) {
    pool_segment<kFormat, kReduce, kVectors>(segment);
  } else {
    pool_by_width<kFormat, kReduce, kVectors + 1>(segment);
  }
}

template <Format kFormat>
void pool_by_reduction(Segment& segment) {
  if (segment.pooling == Pooling::kMax) return pool_by_width<kFormat, Reduce::kMax>(segment);
  if (segment.weights) return pool_by_width<kFormat, Reduce::kWeightedSum>(segment);
  if (segment.table.dim <= kLanes) return sum_one_vector<kFormat>(segment);
  pool_by_width<kFormat, Reduce::kSum, 2>(segment);
}

void pool(Segment* segments, int64_t count) {
  constexpr void (*kByFormat[])(Segment&) = {
      pool_by_reduction<Format::kFp32>, pool_by_reduction<Format::kFp16>, pool_by_reduction<Format::kInt8>,
      pool_by_reduction<Format::kInt4>};
  // Heads are fetched some segments early, so that memory stays busy across tables with few ids each.
  constexpr int64_t kIdsAhead = 16;
  int64_t fetched = 0, ids_fetched = 0;
  for (int64_t s = 0; s < count; ++s) {
    while (fetched < count && (fetched <= s || ids_fetched < segments[s].id_count + kIdsAhead)) {
      Prefetcher(segments[fetched]).head();
      ids_fetched += segments[fetched++].id_count;
    }
    kByFormat[static_cast<int>(segments[s].table.format)](segments[s]);
    ids_fetched -= segments[s].id_count;
  }
}

template <Format kFormat>
void pool_long_bag_as(Segment& segment, bool (*should_stop)()) {
  if (segment.pooling == Pooling::kMax)
    return pool_segment<kFormat, Reduce::kMax, kWide, true>(segment, should_stop);
  if (segment.weights) return pool_segment<kFormat, Reduce::kWeightedSum, kWide, true>(segment, should_stop);
  pool_segment<kFormat, Reduce::kSum, kWide, true>(segment, should_stop);
}

void pool_long_bag(Segment& segment, bool (*should_stop)()) {
  constexpr void (*kByFormat[])(Segment&, bool (*)()) = {
      pool_long_bag_as<Format::kFp32>, pool_long_bag_as<Format::kFp16>, pool_long_bag_as<Format::kInt8>,
      pool_long_bag_as<Format::kInt4>};
  kByFormat[static_cast<int>(segment.table.format)](segment, should_stop);
}

// The checks have no branches, so that the compiler vectorizes them. A value is in [0, top] when neither
// it nor top - value has its sign bit set.
template <class Int, class Unsigned>
int64_t sum_lengths_of(const Int* lengths, int64_t count, int64_t limit, bool* all_ones) {
  const Unsigned top = Unsigned(lesser<uint64_t>(limit, Unsigned(-1) >> 1));
  Unsigned signs = 0, not_one = 0;
  uint64_t sum = 0;
  for (int64_t i = 0; i < count; ++i) {
    const Unsigned length = Unsigned(lengths[i]);
    signs |= length | (top - length);
    not_one |= length ^ 1;
    sum += length;
  }
  *all_ones = not_one == 0;
  return Int(signs) < 0 || sum > uint64_t(limit) ? -1 : int64_t(sum);
}

template <class Int, class Unsigned>
bool all_below_of(const Int* ids, int64_t count, int64_t rows) {
  if (rows == 0) return count == 0;
  const Unsigned top = Unsigned(lesser<uint64_t>(rows - 1, Unsigned(-1) >> 1));
  Unsigned signs = 0;
  for (int64_t i = 0; i < count; ++i) signs |= Unsigned(ids[i]) | (top - Unsigned(ids[i]));
  return Int(signs) >= 0;
}

int64_t sum_lengths(IntView lengths, int64_t count, int64_t limit, bool* all_ones) {
  const void* data = lengths.data;
  return lengths.wide
             ? sum_lengths_of<int64_t, uint64_t>(static_cast<const int64_t*>(data), count, limit, all_ones)
             : sum_lengths_of<int32_t, uint32_t>(static_cast<const int32_t*>(data), count, limit, all_ones);
}

bool all_below(IntView ids, int64_t count, int64_t rows) {
  return ids.wide ? all_below_of<int64_t, uint64_t>(static_cast<const int64_t*>(ids.data), count, rows)
                  : all_below_of<int32_t, uint32_t>(static_cast<const int32_t*>(ids.data), count, rows);
}

bool all_finite(const float* values, int64_t count) {
  // Only an exponent of all ones carries into the sign bit.
  uint32_t signs = 0;
  for (int64_t i = 0; i < count; ++i)
    signs |= (read_unaligned<uint32_t>(values + i) & 0x7f800000u) + 0x00800000u;
  return signs >> 31 == 0;
}

}  // namespace

extern const BagKernels bag_kernels = {pool, pool_long_bag, sum_lengths, all_below, all_finite};

}  // namespace rb::RB_ISA
