// A search has two stages. A fast screen bounds each row's score from both sides, and drops the rows that
// cannot beat a query's k-th best. The few that remain get their exact score. Only that score decides
// anything, so the screen's arithmetic may differ between ISAs, and results still agree to the bit.
#pragma once

#include "base/types.h"

namespace rb {

// The screen reads whole vectors, so it may read this far past a row.
constexpr int64_t kOverreadBytes = 64;
// The 32-bit words of the widest vector, and the rows of the largest tile.
constexpr int64_t kMaxLanes = 16, kMaxTileRows = 64;
// The screen prefetches at most this many rows ahead.
constexpr int64_t kLookaheadRows = 128;
// Past this, the screen's integer sums could wrap, and every row gets an exact score instead.
constexpr int64_t kMaxScreenedDim = 16384;
// An exact score keeps this many partial sums, and its inputs are padded with zeros to a multiple.
constexpr int kPartialSums = 8;

// The CPU's prefetcher keeps only a few lines of one stream in flight, so a scan reads several in turn.
constexpr int kStreams = 4;

// Into the second cache, which can wait for more lines at once than the first.
RB_INLINE void prefetch_row(uintptr_t start, int64_t stride) {
  // Rows start at multiples of a power of two, so no line begins in a row after this byte.
  const int64_t last = stride - lesser(stride & -stride, kCacheLine);
  for (int64_t at = 0; at < last; at += kCacheLine)
    __builtin_prefetch(reinterpret_cast<void*>(start + at), 0, 1);
  __builtin_prefetch(reinterpret_cast<void*>(start + last), 0, 1);
}

// Row i is list[i], or without a list, first + i % kStreams * spacing + i / kStreams.
struct RowOrder {
  const int64_t* list;
  int64_t first, spacing;
};

// Rows that passed the screen, with bounds on their scaled scores. No bound is a NaN.
struct Candidates {
  int64_t* rows;
  float *lower, *upper;
  int64_t count;
  // The screen pauses at this count. There is room for a tile more.
  int64_t limit;
};

// A query as the screen sees it: scaled, and for integer formats cut to 16 bits.
struct Probe {
  // One word a step: a float, or the two int16 that meet a pair of codes.
  const uint32_t* words;
  int64_t steps;
  // The same words, with those that meet the same pair of each stored word side by side. Each such plane is
  // padded with zeros to `plane_words`, a multiple of kMaxLanes.
  const uint32_t* planes;
  int64_t plane_words;
  // For int8 rows, each entry as 256 * high + low: a plane of the signed high bytes, and then one of the low.
  const uint32_t* digits;
  // What the query was scaled by, which meets a row's entry in the table of biases.
  float gain;
  // The sum of the scaled query, which meets a quantized row's offset.
  float sum;
  // The screen's error is at most this times the row's magnitude.
  float slack;
  // A row whose score is below this is dropped. It is scaled as the query is, and for cosine multiplied by
  // the query's norm.
  float threshold;
  bool cosine;
  Candidates found;
};

struct Screen {
  TableView table;
  // Of width 1, or null.
  const TableView* biases;
  Probe* probes;
  int64_t probe_count;
  bool needs_norms;
  // 2 * tile_rows * (dim + 32) floats, aligned to a cache line.
  float* scratch;
};

struct ExactSums {
  double dot, squared_norm;
};

struct TopKKernels {
  int tile_rows;
  // Screens rows `start` to `stop` of the order, or pauses after a tile that fills a probe. Returns where it
  // ended. Valid rows must follow up to a whole tile, and in a list, kLookaheadRows more, to be prefetched.
  int64_t (*screen)(const Screen& screen, const RowOrder& order, int64_t start, int64_t stop);
  // `decoded` is scratch for one row, whose padding stays zero.
  ExactSums (*exact_sums)(const TableView& table, int64_t row, const double* query, bool with_norm,
                          float* decoded);
  float (*bias_of)(const TableView& biases, int64_t row);
};

}  // namespace rb
