// The bag kernel. Each column is the sum of its decoded values in id order, at any vector width.
#pragma once

#include "bag/kernels.h"
#include "bag/prefetch.h"
#include "simd/rows.h"

namespace rb::RB_ISA {

enum class Reduce { kSum, kWeightedSum, kMax };

// A row of up to this many vectors is narrow: its totals stay in registers. Wider ones are kWide.
constexpr int kNarrowVectors = 8;
constexpr int kWide = 0;
constexpr int64_t kIdsBetweenChecks = 1024;

template <Reduce kReduce>
RB_INLINE F32 identity() {
  return splat(kReduce == Reduce::kMax ? -__builtin_inff() : 0.0f);
}

template <Reduce kReduce>
RB_INLINE F32 combine(F32 total, F32 value, F32 weight) {
  if constexpr (kReduce == Reduce::kSum) return total + value;
  if constexpr (kReduce == Reduce::kWeightedSum) return fma(weight, value, total);
  return max(value, total);
}

// Unless kLeastLanes is 0, the last vector has at least that many columns and fewer than twice as many.
template <Format kFormat, Reduce kReduce, int kVectors, int kLeastLanes>
struct Totals {
  static constexpr int kLast = kVectors - 1;
  F32 vectors[kVectors];
  int last_lanes;
  float* out;

  RB_INLINE explicit Totals(const TableView& table) : last_lanes(int(table.dim) - kLast * kLanes) {
    // Changes no value. It tells the compiler the range, so that loading a row needs no branch.
    if (kLeastLanes)
      last_lanes = lesser(larger(last_lanes, kLeastLanes), lesser(2 * kLeastLanes - 1, kLanes));
  }

  RB_INLINE static int64_t lines(const TableView&) {
    return lines_to_prefetch(row_bytes(kFormat, kVectors * kLanes));
  }

  RB_INLINE void begin(float* to) {
    out = to;
    RB_UNROLL
    for (int v = 0; v < kVectors; ++v) vectors[v] = identity<kReduce>();
  }

  RB_INLINE void add(const Row<kFormat>& row, F32 weight) {
    RB_UNROLL
    for (int v = 0; v < kLast; ++v) vectors[v] = combine<kReduce>(vectors[v], row.at(v * kLanes), weight);
    const F32 last = last_lanes == kLanes ? row.at(kLast * kLanes) : row.last(kLast * kLanes, last_lanes);
    vectors[kLast] = combine<kReduce>(vectors[kLast], last, weight);
  }

  template <class Change>
  RB_INLINE void apply(Change change) {
    RB_UNROLL
    for (int v = 0; v < kVectors; ++v) vectors[v] = change(vectors[v]);
  }

  RB_INLINE void end() {
    RB_UNROLL
    for (int v = 0; v < kLast; ++v) store(out + v * kLanes, vectors[v]);
    store_first(out + kLast * kLanes, vectors[kLast], last_lanes);
  }
};

// Whole vectors add up in the output itself, so that each row is read once, front to back.
template <Format kFormat, Reduce kReduce>
struct Totals<kFormat, kReduce, kWide, 0> {
  int64_t whole;
  int last_lanes;
  bool started;
  F32 last;
  float* out;

  RB_INLINE explicit Totals(const TableView& table)
      : whole(table.dim / kLanes * kLanes), last_lanes(int(table.dim % kLanes)) {}

  RB_INLINE static int64_t lines(const TableView& table) { return lines_to_prefetch(table.stride); }

  RB_INLINE void begin(float* to) {
    out = to;
    started = false;
    last = identity<kReduce>();
  }

  RB_INLINE void add(const Row<kFormat>& row, F32 weight) {
    if (started) {
#pragma GCC unroll 8
      for (int64_t c = 0; c < whole; c += kLanes)
        store(out + c, combine<kReduce>(load(out + c), row.at(c), weight));
    } else {
#pragma GCC unroll 8
      for (int64_t c = 0; c < whole; c += kLanes) {
        store(out + c, combine<kReduce>(identity<kReduce>(), row.at(c), weight));
      }
    }
    started = true;
    if (last_lanes) last = combine<kReduce>(last, row.last(whole, last_lanes), weight);
  }

  template <class Change>
  RB_INLINE void apply(Change change) {
    for (int64_t c = 0; c < whole; c += kLanes) store(out + c, change(load(out + c)));
    last = change(last);
  }

  RB_INLINE void end() {
    if (last_lanes) store_first(out + whole, last, last_lanes);
  }
};

// A call in the loop would push a narrow row's totals out of registers, so only a wide kernel can stop.
template <Format kFormat, Reduce kReduce, int kVectors, bool kStops = false, int kLeastLanes = 0>
void pool_segment(Segment& segment, bool (*should_stop)() = nullptr) {
  // Local copies, which stores to the output cannot alias.
  const TableView table = segment.table;
  const IntView ids = segment.ids, lengths = segment.lengths;
  const int64_t id_count = segment.id_count, padding_id = segment.padding_id;
  const int64_t bag_count = segment.bag_count, out_stride = segment.out_stride;
  const float* const weights = segment.weights;
  const bool mean = segment.pooling == Pooling::kMean;
  const Prefetcher prefetcher(segment);
  // A row that is slow to decode leaves the CPU's window too full to recover from a dropped prefetch.
  constexpr int kRequests = (kFormat == Format::kInt8 || kFormat == Format::kInt4) && kVectors > 4 ? 4 : 2;
  float* out = segment.out;

  Totals<kFormat, kReduce, kVectors, kLeastLanes> totals(table);
  int64_t i = 0;
  for (int64_t bag = 0; bag < bag_count; ++bag, out += out_stride) {
    // Clamped, in case another thread changes the lengths after they were checked.
    int64_t count = int64_t(lesser(uint64_t(lengths.data ? lengths[bag] : 1), uint64_t(id_count - i)));
    totals.begin(out);
    for (const int64_t end = i + count; i < end; ++i) {
      if (kStops && RB_UNLIKELY(i % kIdsBetweenChecks == 0) && should_stop()) return;
      prefetcher.ahead_of<kRequests>(i, totals.lines(table));
      const int64_t id = ids[i];
      if (RB_UNLIKELY(uint64_t(id) >= uint64_t(table.rows) || id == padding_id)) {
        if (uint64_t(id) >= uint64_t(table.rows)) segment.met_bad_id = true;
        --count;
        continue;
      }
      const F32 weight = splat(kReduce == Reduce::kWeightedSum ? weights[i] : 1.0f);
      totals.add(Row<kFormat>(table.data + id * table.stride, table.stride), weight);
    }
    if (RB_UNLIKELY(count == 0)) {
      totals.apply([](F32) { return splat(0.0f); });
    } else if (mean && count > 1) {
      totals.apply([divisor = splat(float(count))](F32 total) { return total / divisor; });
    }
    totals.end();
  }
}

}  // namespace rb::RB_ISA
