// The screen for many probes, and for narrow rows. The tile is first transposed into a panel with one row in
// each lane, so that no sum crosses lanes and all probes share the unpacking.
#pragma once

#include "topk/tile.h"

namespace rb::RB_ISA {

// Calls use(words) for each chunk of kLanes rows, with zeros after their first `bits`.
template <class Use>
RB_INLINE void for_each_chunk(RowStarts from, int64_t bits, const Use& use) {
  // A copy, which no store to the panel can change, stays in registers.
  const uint8_t* rows[kLanes];
  RB_UNROLL for (int r = 0; r < kLanes; ++r) rows[r] = from[r];
  I32 words[4];
  int64_t at = 0;
  for (; bits >= 8 * kChunkBytes; bits -= 8 * kChunkBytes, at += kChunkBytes) {
    transpose_chunk(rows, at, words);
    use(words);
  }
  if (bits == 0) return;
  transpose_chunk(rows, at, words);
  RB_UNROLL for (int w = 0; w < 4; ++w) words[w] = words[w] & splat_int(low_bits(bits - 32 * w));
  use(words);
}

RB_INLINE void unpack_floats(RowStarts rows, int64_t dim, bool needs_norms, float* panel, RowFacts& facts) {
  FloatSums squares[4];
  for_each_chunk(rows, 32 * dim, [&](const I32(&words)[4]) __attribute__((always_inline)) {
    RB_UNROLL for (int w = 0; w < 4; ++w, panel += kTileRows) {
      store(panel, words[w]);
      squares[w].add(words[w], words[w]);
    }
  });
  facts.describe_floats((squares[0].total() + squares[1].total()) + (squares[2].total() + squares[3].total()),
                        dim, needs_norms);
}

template <Format kFormat, bool kNeedsNorms>
RB_INLINE void unpack_codes(RowStarts rows, int64_t dim, float* panel, RowFacts& facts) {
  PairSums codes, squares;
  const int64_t bits = dim * (kFormat == Format::kInt8 ? 8 : 4);
  for_each_chunk(rows, bits, [&](const I32(&words)[4]) __attribute__((always_inline)) {
    RB_UNROLL for (const I32 word : words) {
      RB_UNROLL for (int step = 0; step < kStepsPerWord<kFormat>; ++step, panel += kTileRows) {
        const I32 pairs = step_of<kFormat>(word, step);
        store(panel, pairs);
        if constexpr (kNeedsNorms) {
          codes.add(pairs, splat_int(0x00010001));
          squares.add(pairs, pairs);
        }
      }
    }
  });
  facts.describe_codes<kFormat>(rows, row_bytes(kFormat, dim));
  if constexpr (kNeedsNorms) facts.set_norm_of_codes(codes.total(), squares.total(), dim);
}

// Multiplies kVectors vectors of the panel, from `first` on, by kProbes probes.
template <bool kCodes, int kVectors, int kProbes>
RB_INLINE void multiply_block(const float* panel, int first, const Probe* probes, F32 (*dots)[kTileVectors]) {
  typename SumsOf<kCodes>::Type sums[kProbes][kVectors];
  panel += first * kLanes;
  for (int64_t step = 0; step < probes->steps; ++step, panel += kTileRows) {
    RB_UNROLL for (int p = 0; p < kProbes; ++p) {
      const I32 word = splat_int(static_cast<int32_t>(probes[p].words[step]));
      RB_UNROLL for (int v = 0; v < kVectors; ++v) sums[p][v].add(load_int(panel + v * kLanes), word);
    }
  }
  RB_UNROLL for (int p = 0; p < kProbes; ++p) {
    RB_UNROLL for (int v = 0; v < kVectors; ++v) dots[p][first + v] = sums[p][v].total();
  }
}

template <bool kCodes>
__attribute__((noinline)) bool screen_panel(const Screen& screen, const Tile& tile) {
  bool is_full = false;
  F32 dots[4][kTileVectors];
  Probe *probe = screen.probes, *end = probe + screen.probe_count;
  for (; end - probe >= 4; probe += 4) {
    for (int first = 0; first < kTileVectors; first += 2) {
      multiply_block<kCodes, 2, 4>(screen.scratch, first, probe, dots);
    }
    for (int p = 0; p < 4; ++p) is_full |= keep_contenders<kCodes>(tile, probe[p], dots[p]);
  }
  for (; probe < end; ++probe) {
    multiply_block<kCodes, kTileVectors, 1>(screen.scratch, 0, probe, dots);
    is_full |= keep_contenders<kCodes>(tile, *probe, dots[0]);
  }
  return is_full;
}

// Says whether a probe is now full.
template <Format kFormat>
RB_INLINE bool screen_as_panel(const Screen& screen, Tile& tile) {
  const TableView table = screen.table;
  for (int v = 0; v < kTileVectors; ++v) {
    RowStarts rows = tile.starts + v * kLanes;
    float* panel = screen.scratch + v * kLanes;
    for (int r = 0; r < kLanes; ++r) prefetch_row(tile.later[v * kLanes + r], table.stride);
    if constexpr (kFormat == Format::kFp16) {
      const uint8_t* widened[kLanes];
      for (int r = 0; r < kLanes; ++r) {
        float* to = screen.scratch + (kTileRows + r) * (table.dim + 32);
        for (int64_t i = 0; i < table.dim; i += kLanes) store(to + i, load_halves(rows[r] + 2 * i));
        widened[r] = reinterpret_cast<const uint8_t*>(to);
      }
      unpack_floats(widened, table.dim, screen.needs_norms, panel, tile.facts[v]);
    } else if constexpr (kFormat == Format::kFp32) {
      unpack_floats(rows, table.dim, screen.needs_norms, panel, tile.facts[v]);
    } else if (screen.needs_norms) {
      unpack_codes<kFormat, true>(rows, table.dim, panel, tile.facts[v]);
    } else {
      unpack_codes<kFormat, false>(rows, table.dim, panel, tile.facts[v]);
    }
  }
  return screen_panel<kHasCodes<kFormat>>(screen, tile);
}

}  // namespace rb::RB_ISA
