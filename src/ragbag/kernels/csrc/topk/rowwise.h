// The screen for a probe or two, which could not repay a transposition. Each row is multiplied as it lies in
// memory, and only the sums are brought into one row a lane.
#pragma once

#include "topk/tile.h"

namespace rb::RB_ISA {

// Lanes whose number has the bit kDistance get the sum of two of b's lanes, and the others of two of a's.
template <int kDistance>
RB_INLINE F32 add_pairs(F32 a, F32 b) {
  const Mask from_b = (load_int(kLaneIndices) & splat_int(kDistance)) == splat_int(kDistance);
  return select(from_b, b, a) + swap_lanes<kDistance>(select(from_b, a, b));
}

// Multiplies the stored words of a row by a probe's planes.
template <Format kFormat>
struct RowDot {
  typename SumsOf<kHasCodes<kFormat>>::Type sums;

  static RB_INLINE const uint32_t* planes(const Probe& probe) { return probe.planes; }
  RB_INLINE void add(I32 word, const I32 (&factors)[kStepsPerWord<kFormat>]) {
    RB_UNROLL for (int step = 0; step < kStepsPerWord<kFormat>; ++step)
        sums.add(step_of<kFormat>(word, step), factors[step]);
  }
  RB_INLINE F32 total() const { return sums.total(); }
};

#if defined(RB_VNNI)
template <>
struct RowDot<Format::kInt8> : DigitSums {
  static RB_INLINE const uint32_t* planes(const Probe& probe) { return probe.digits; }
};
#endif

// Partial sums of kRows rows. Lane i belongs to row i % kRows.
struct RowSums {
  F32 dots, squares, codes;
};

// kDim is the table's, or 0 for any. A short row spends most of its time on loops unless they are unrolled.
template <Format kFormat, bool kNeedsNorms, int kDim = 0>
class RowwiseScreen {
 public:
  // What one vector holds of a row.
  static constexpr int64_t kVectorBytes = (kFormat == Format::kFp16 ? 2 : 4) * kLanes;

  RB_INLINE explicit RowwiseScreen(const TableView& table) : table_(table) {
    int32_t words[kLanes];
    for (int w = 0; w < kLanes; ++w) words[w] = low_bits(bits() % (32 * kLanes) - 32 * w);
    rest_ = load_int(words);
  }

  // Says whether a probe is now full.
  RB_INLINE bool operator()(const Screen& screen, Tile& tile) const {
    bool is_full = false;
    for (int64_t p = 0; p < screen.probe_count; ++p) {
      Probe& probe = screen.probes[p];
      F32 dots[kTileVectors];
      for (int v = 0; v < kTileVectors; ++v) {
        const RowSums sums = sum_rows<kLanes>(tile, v * kLanes, probe);
        dots[v] = sums.dots;
        RowFacts& facts = tile.facts[v];
        if constexpr (kCodes) {
          facts.describe_codes<kFormat>(tile.starts + v * kLanes, stride());
          if constexpr (kNeedsNorms) facts.set_norm_of_codes(sums.codes, sums.squares, dim());
        } else if constexpr (kNeedsNorms) {
          facts.describe_floats(sums.squares, dim(), true);
        } else {
          // The norm of these rows together bounds that of each, and is cheaper to sum.
          facts.describe_floats(fold_lanes(sums.squares, [](F32 a, F32 b) { return a + b; }), dim(), false);
        }
      }
      is_full |= keep_contenders<kCodes>(tile, probe, dots);
    }
    return is_full;
  }

 private:
  static constexpr bool kCodes = kHasCodes<kFormat>;
  // Rows that share each load of the probe, unless it can stay in registers.
  static constexpr int kRowsAtOnce = kDim ? 1 : lesser(kLanes, 4);

  RB_INLINE int64_t dim() const { return kDim ? kDim : table_.dim; }
  RB_INLINE int64_t stride() const { return row_bytes(kFormat, dim()); }
  // Those of a row's values, once they are in vectors.
  RB_INLINE int64_t bits() const {
    return dim() * (kFormat == Format::kInt8 ? 8 : kFormat == Format::kInt4 ? 4 : 32);
  }

  template <int kDistance>
  static RB_INLINE RowSums joined(const RowSums& a, const RowSums& b) {
    return {add_pairs<kDistance>(a.dots, b.dots),
            kNeedsNorms ? add_pairs<kDistance>(a.squares, b.squares) : a.squares + b.squares,
            add_pairs<kDistance>(a.codes, b.codes)};
  }

  template <int kRows>
  static RB_INLINE RowSums all_joined(const RowSums* sums) {
    if constexpr (kRows == 1) {
      return *sums;
    } else {
      return joined<kRows / 2>(all_joined<kRows / 2>(sums), all_joined<kRows / 2>(sums + kRows / 2));
    }
  }

  template <int kRows>
  RB_INLINE RowSums sum_rows(const Tile& tile, int first, const Probe& probe) const {
    if constexpr (kRows > kRowsAtOnce) {
      const RowSums low = sum_rows<kRows / 2>(tile, first, probe);
      return joined<kRows / 2>(low, sum_rows<kRows / 2>(tile, first + kRows / 2, probe));
    } else {
      // Where rows come in streams, prefetching them too would only slow the CPU's own prefetcher.
      if (tile.is_listed) {
        RB_UNROLL for (int r = 0; r < kRows; ++r) prefetch_row(tile.later[first + r], stride());
      }
      RowDot<kFormat> dots[kRows];
      typename SumsOf<kCodes>::Type squares[kRows], codes[kRows];
      const auto add_vector = [&](int64_t vector, bool is_rest) __attribute__((always_inline)) {
        I32 factors[kStepsPerWord<kFormat>];
        RB_UNROLL for (int step = 0; step < kStepsPerWord<kFormat>; ++step) {
          factors[step] =
              load_int(RowDot<kFormat>::planes(probe) + step * probe.plane_words + vector * kLanes);
        }
        RB_UNROLL for (int r = 0; r < kRows; ++r) {
          const uint8_t* from = tile.starts[first + r] + vector * kVectorBytes;
          I32 word = pinned(kFormat == Format::kFp16 ? bits_of(load_halves(from)) : load_int(from));
          if (is_rest) word = word & rest_;
          dots[r].add(word, factors);
          RB_UNROLL for (int step = 0; step < kStepsPerWord<kFormat>; ++step) {
            [[maybe_unused]] const I32 values = step_of<kFormat>(word, step);
            if constexpr (kNeedsNorms || !kCodes) squares[r].add(values, values);
            if constexpr (kNeedsNorms && kCodes) codes[r].add(values, splat_int(0x00010001));
          }
        }
      };
      const int64_t whole = uint64_t(bits()) / (32 * kLanes);
      if constexpr (kDim) {
        RB_UNROLL for (int64_t vector = 0; vector < whole; ++vector) add_vector(vector, false);
      } else {
        for (int64_t vector = 0; vector < whole; ++vector) add_vector(vector, false);
      }
      if (bits() % (32 * kLanes)) add_vector(whole, true);
      RowSums sums[kRows];
      RB_UNROLL for (int r = 0; r < kRows; ++r) {
        sums[r] = {dots[r].total(), squares[r].total(), codes[r].total()};
      }
      return all_joined<kRows>(sums);
    }
  }

  TableView table_;
  // The bits of the last vector that belong to the row.
  I32 rest_;
};

}  // namespace rb::RB_ISA
