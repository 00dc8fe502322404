// A tile of rows, and how their sums become bounds and candidates. query.cpp derives the error bound.
#pragma once

#include "simd/rows.h"
#include "topk/kernels.h"
#include "topk/vec_words.h"

namespace rb::RB_ISA {

constexpr int kTileVectors = 4;
constexpr int kTileRows = kTileVectors * kLanes;
static_assert(kLanes <= kMaxLanes && kTileRows <= kMaxTileRows && kTileRows % kStreams == 0);

// What the screen knows of kLanes rows, besides their products with the probes.
struct RowFacts {
  // Between these, no product in the screen overflows, and what underflows is far below the slack.
  static constexpr float kLeastMagnitude = 0x1p-40f, kGreatestMagnitude = 0x1p40f;

  F32 scale, offset;
  // Infinite for a row too large to screen.
  F32 magnitude;
  F32 least_norm, greatest_norm;

  RB_INLINE void describe_floats(F32 squares, int64_t dim, bool needs_norms) {
    set_magnitude(sqrt(squares));
    if (needs_norms) set_norm(squares, magnitude * magnitude * splat((dim + 16) * 0x1p-23f));
  }

  template <Format kFormat>
  RB_INLINE void describe_codes(RowStarts rows, int64_t stride) {
    I32 words[4];
    transpose_chunk(rows, stride - row_bytes(kFormat, 0), words);
    scale = kFormat == Format::kInt8 ? bits_as_float(words[0]) : widen_halves(words[0]);
    offset = kFormat == Format::kInt8 ? bits_as_float(words[1]) : widen_halves(shift_right<16>(words[0]));
    set_magnitude(abs(offset) + abs(scale) * splat(kFormat == Format::kInt8 ? 255 : 15));
  }

  RB_INLINE void set_norm_of_codes(F32 codes, F32 squares, int64_t dim) {
    const F32 count = splat(static_cast<float>(dim));
    set_norm(scale * scale * squares + offset * ((scale + scale) * codes + offset * count),
             magnitude * magnitude * count * splat(0x1p-19f));
  }

 private:
  RB_INLINE void set_magnitude(F32 size) {
    magnitude =
        select(splat(kGreatestMagnitude) > size, max(size, splat(kLeastMagnitude)), splat(__builtin_inff()));
  }

  RB_INLINE void set_norm(F32 squared, F32 error) {
    least_norm = sqrt(max(squared - error, splat(0)));
    greatest_norm = sqrt(squared + error);
  }

  // A finite half in the low bits of each word. Subnormal floats are avoided, since Intel is slow at them.
  static RB_INLINE F32 widen_halves(I32 words) {
    const I32 size = words & splat_int(0x7fff), sign = shift_left<16>(words & splat_int(0x8000));
    const F32 normal = bits_as_float(shift_left<13>(size) + splat_int(0x38000000));
    const F32 widened = select(splat(0x400) > to_float(size), to_float(size) * splat(0x1p-24f), normal);
    return bits_as_float(bits_of(widened) | sign);
  }
};

struct Tile {
  RowFacts facts[kTileVectors];
  const uint8_t* starts[kTileRows];
  float biases[kTileRows];
  bool has_biases, is_listed;
  const int64_t* rows;
  // The starts of rows to fetch meanwhile, which may lie past the table.
  uintptr_t later[kTileRows];
  // One bit a row, clear for those that only fill the tile.
  uint64_t present;
};

// A scaled score, before any division by the row's norm, is within `error` of `value`.
struct Estimate {
  F32 value, error;
};

template <bool kCodes>
RB_INLINE Estimate estimate(const Tile& tile, int vector, const Probe& probe, F32 dots) {
  const RowFacts& rows = tile.facts[vector];
  if constexpr (kCodes) dots = dots * rows.scale + rows.offset * splat(probe.sum);
  const F32 error = rows.magnitude * splat(probe.slack);
  if (!tile.has_biases) return {dots, error};
  // Raising a bias that is meant to hide its row keeps the upper bound true, and finite.
  const F32 bias = load(tile.biases + vector * kLanes) * splat(probe.gain), floor = splat(-0x1p126f);
  const F32 raised = select(floor > bias, floor, bias);
  // The gain, the product, this sum and the bound are each rounded once.
  return {dots + raised, error + abs(raised) * splat(0x1p-21f)};
}

template <bool kCodes>
__attribute__((noinline)) void add_candidates(const Tile& tile, Probe& probe, const F32* dots,
                                              uint64_t kept) {
  const F32 infinity = splat(__builtin_inff()), least = splat(-__builtin_inff()), zero = splat(0);
  float lowers[kTileRows], uppers[kTileRows];
  for (int v = 0; v < kTileVectors; ++v) {
    const auto [value, error] = estimate<kCodes>(tile, v, probe, dots[v]);
    F32 lower = value - error, upper = value + error;
    if (probe.cosine) {
      const RowFacts& rows = tile.facts[v];
      lower = lower / select(lower > zero, rows.greatest_norm, rows.least_norm);
      upper = upper / select(zero > upper, rows.greatest_norm, rows.least_norm);
    }
    // This turns a NaN into no bound, and so a lower bound that rests on a raised bias.
    store(lowers + v * kLanes, select(lower > splat(-0x1p125f), lower, least));
    store(uppers + v * kLanes, select(upper > least, upper, infinity));
  }
  Candidates found = probe.found;
  for (; kept; kept &= kept - 1, ++found.count) {
    const int i = __builtin_ctzll(kept);
    found.rows[found.count] = tile.rows[i];
    found.lower[found.count] = lowers[i];
    found.upper[found.count] = uppers[i];
  }
  probe.found.count = found.count;
}

// Gives the probe the rows that may reach its threshold, and says whether it is now full.
template <bool kCodes>
RB_INLINE bool keep_contenders(const Tile& tile, Probe& probe, const F32* dots) {
  uint64_t dropped = 0;
  RB_UNROLL for (int v = 0; v < kTileVectors; ++v) {
    const auto [value, error] = estimate<kCodes>(tile, v, probe, dots[v]);
    F32 limit = splat(probe.threshold);
    if (probe.cosine) {
      limit = limit * (probe.threshold < 0 ? tile.facts[v].greatest_norm : tile.facts[v].least_norm);
    }
    // A NaN on either side keeps the row.
    dropped |= uint64_t{mask_bits(limit > value + error)} << (v * kLanes);
  }
  const uint64_t kept = tile.present & ~dropped;
  if (!kept) return false;
  add_candidates<kCodes>(tile, probe, dots, kept);
  return probe.found.count >= probe.found.limit;
}

}  // namespace rb::RB_ISA
