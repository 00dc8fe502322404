// A search has two stages. A fast screen bounds each row's score from above, and drops the rows that cannot
// beat a query's k-th best. The few that remain get their exact score. Only that score decides anything, so
// the screen's arithmetic may differ between ISAs, and results still agree to the bit.
#pragma once

#include "base/types.h"

namespace rb {

// The screen reads rows in chunks of this many bytes, so it may read that far past a tile.
constexpr int64_t kChunkBytes = 16;
// Past this, the screen's integer sums could wrap, and every row gets an exact score instead.
constexpr int64_t kMaxScreenedDim = 16384;
// An exact score keeps this many partial sums, and its inputs are padded with zeros to a multiple.
constexpr int kPartialSums = 8;

// A query as the screen sees it: scaled, and for integer formats cut to 16 bits.
struct Probe {
  // One word a step: a float, or the two int16 that meet a pair of codes.
  const uint32_t* words;
  int64_t steps;
  // The sum of the scaled query, which meets a row's bias.
  float sum;
  // The screen's error is at most this times the row's magnitude.
  float slack;
  // The score to beat, scaled as the query is, and for cosine multiplied by its norm.
  float threshold;
  bool cosine;
  // Set by the screen: bit i says that row i of the tile may beat the threshold.
  uint64_t survivors;
};

struct Screen {
  Format format;
  int64_t dim;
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
  // Screens tile_rows rows, and says whether any probe has a survivor.
  bool (*screen)(const Screen& screen, const uint8_t* tile);
  // `decoded` is scratch for one row, whose padding stays zero.
  ExactSums (*exact_sums)(const TableView& table, int64_t row, const double* query, bool with_norm,
                          float* decoded);
};

}  // namespace rb
