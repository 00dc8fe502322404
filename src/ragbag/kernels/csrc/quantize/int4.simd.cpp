// Searches each row's int4 scale and bias for the least squared error.
//
// Each lane holds one row and takes the same steps, so no result depends on the vector width. Every candidate
// is judged as it would be stored, with an fp16 scale and bias. One that overflows has no finite error, and
// so never wins.
#include "quantize/kernels.h"
#include "simd/vec.h"

namespace rb::RB_ISA {
namespace {

static_assert(kLanes <= kRowsSearchedAtOnce);

constexpr float kTopCode = 15;

// The 16 levels bias + code * scale. A negative scale counts down from the top of the row.
struct Grid {
  F32 bias, scale;
};

RB_INLINE Grid select(Mask mask, const Grid& yes, const Grid& no) {
  return {select(mask, yes.bias, no.bias), select(mask, yes.scale, no.scale)};
}

RB_INLINE F32 nearest_half(F32 x) {
  uint16_t halves[kLanes];
  store_halves(halves, x);
  return load_halves(halves);
}

RB_INLINE F32 half_at_most(F32 x) {
  const F32 nearest = nearest_half(x);
  // Over half of the gap to the next half below, and under one and a half.
  const F32 step = max(abs(nearest) * splat(0x1.2p-11f), splat(0x1p-24f));
  return select(nearest > x, nearest_half(nearest - step), nearest);
}

RB_INLINE F32 half_at_least(F32 x) { return splat(0) - half_at_most(splat(0) - x); }

RB_INLINE F32 scale_between(F32 first, F32 last) { return (last - first) / splat(kTopCode); }

RB_INLINE Grid stored_grid(F32 first, F32 last) {
  const F32 bias = nearest_half(first);
  return {bias, nearest_half(scale_between(bias, last))};
}

// A NaN gives 0. Floats near 2^23 are whole numbers, so the sum does the rounding.
RB_INLINE F32 nearest_code(F32 position) {
  return (min(max(position, splat(0)), splat(kTopCode)) + splat(0x1p23f)) - splat(0x1p23f);
}

// A grid, and the squared error that it gives or promises.
struct Choice {
  Grid grid{splat(0), splat(0)};
  F32 error = splat(__builtin_inff());

  RB_INLINE void offer(const Grid& other, F32 other_error) {
    const Mask wins = error > other_error;
    grid = select(wins, other, grid);
    error = select(wins, other_error, error);
  }
};

// Sums over a row of its codes and of their residues, which are in steps of the grid.
struct Moments {
  F32 code, code_code, residue, code_residue, residue_residue;
};

class RangeSearch {
 public:
  // Spare lanes repeat the last row.
  RangeSearch(const float* rows, int count, int64_t dim, float* columns) : columns_(columns), dim_(dim) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const float* row = rows + lesser(lane, count - 1) * dim;
      for (int64_t i = 0; i < dim; ++i) columns[i * kLanes + lane] = row[i];
    }
    for (int64_t i = 0; i < dim; ++i) {
      // Far below the finest fp16 scale. Left in, such values would lead to slow subnormal arithmetic.
      const F32 x = select(splat(0x1p-40f) > abs(column(i)), splat(0), column(i));
      store(columns + i * kLanes, x);
      low_ = min(low_, x);
      high_ = max(high_, x);
    }
  }

  // Tries the tightest grids that clip nothing, and returns the lanes for which one exists.
  unsigned cover() {
    const F32 bottom = half_at_most(low_), top = half_at_least(high_);
    try_both({bottom, half_at_least(scale_between(bottom, high_))},
             {top, half_at_most(scale_between(top, low_))});
    return mask_bits(splat(__builtin_inff()) > best_.error);
  }

  // The greedy search of Guan et al. (2019), at PyTorch's settings: trims whichever end costs less, in steps
  // of 1/200 of the range, until 16% is gone. Having seen those grids, we cannot end on a worse one.
  void trim_greedily() {
    const F32 step = (high_ - low_) / splat(200);
    F32 low = low_, high = high_;
    try_both(stored_grid(low, high), stored_grid(high, low));
    for (int i = 0; i <= 32; ++i) {
      const Mask trim_low = try_both(stored_grid(low + step, high), stored_grid(low, high - step));
      low = select(trim_low, low + step, low);
      high = select(trim_low, high, high - step);
    }
  }

  // The error is rugged in the two ends, so least squares starts from many, and then from around the best.
  void refit() {
    const F32 step = scale_between(low_, high_);
    const auto start_at = [&](F32 first, F32 last) { return Grid{first, scale_between(first, last)}; };
    Choice fitted = fit(best_.grid);
    const auto fit_from = [&](const Grid& start) {
      const Choice found = fit(start);
      fitted.offer(found.grid, found.error);
    };
    constexpr float kClips[] = {-0.25f, 0.1f, 0.5f, 0.9f};
    for (const float below : kClips) {
      for (const float above : kClips)
        fit_from(start_at(low_ + step * splat(below), high_ - step * splat(above)));
    }
    constexpr float kNudges[] = {0.35f, 0.15f};
    for (const float nudge : kNudges) {
      const F32 first = fitted.grid.bias, last = fma(splat(kTopCode), fitted.grid.scale, first);
      for (int around = 0; around < 9; ++around) {
        const F32 down = splat(nudge * (around / 3 - 1)), up = splat(nudge * (around % 3 - 1));
        fit_from(start_at(first + step * down, last + step * up));
      }
    }
    fit_from(fitted.grid);
    // Rounding moves the bias, so the scale is fitted once more.
    const Grid rounded{nearest_half(fitted.grid.bias), nearest_half(fitted.grid.scale)};
    const Moments sums = moments(rounded);
    const F32 stretch = sums.code_residue / sums.code_code;
    try_both(rounded, {rounded.bias, nearest_half(fma(stretch, rounded.scale, rounded.scale))});
  }

  // For a row that is tiny, or narrow and far from zero, fp16 has only a few biases near each end, and least
  // squares cannot choose among them.
  void scan_narrow_rows() {
    const F32 bias_gap = max(max(abs(low_), abs(high_)) * splat(0x1p-10f), splat(0x1p-24f));
    const Mask narrow =
        select(best_.error > splat(0), bias_gap, splat(0)) * splat(8) > scale_between(low_, high_);
    if (!mask_bits(narrow)) return;
    // A NaN keeps the other lanes as they would be without such a neighbour.
    const F32 low = select(narrow, low_, splat(__builtin_nanf(""))), high = select(narrow, high_, low);
    scan_scales(half_at_most(low), high);
    scan_scales(half_at_least(low), high);
    scan_scales(half_at_least(high), low);
    scan_scales(half_at_most(high), low);
  }

  void write(int count, uint8_t* out) const {
    const int64_t stride = row_bytes(Format::kInt4, dim_);
    const F32 bias = best_.grid.bias, inverse = splat(1) / best_.grid.scale;
    const auto code = [&](int64_t i) {
      return i < dim_ ? nearest_code((column(i) - bias) * inverse) : splat(0);
    };
    for (int64_t i = 0; i < dim_; i += 2) {
      uint8_t bytes[kLanes];
      store_bytes(bytes, round_to_int(code(i) + code(i + 1) * splat(16)));
      for (int lane = 0; lane < count; ++lane) out[lane * stride + i / 2] = bytes[lane];
    }
    uint16_t scales[kLanes], biases[kLanes];
    store_halves(scales, best_.grid.scale);
    store_halves(biases, bias);
    for (int lane = 0; lane < count; ++lane) {
      write_unaligned(out + (lane + 1) * stride - 4, scales[lane]);
      write_unaligned(out + (lane + 1) * stride - 2, biases[lane]);
    }
  }

 private:
  RB_INLINE F32 column(int64_t i) const { return load(columns_ + i * kLanes); }

  // Two at once, since one sum alone would wait on its own additions. Returns where the first is better.
  __attribute__((noinline)) Mask try_both(const Grid& first, const Grid& second) {
    const Grid grids[] = {first, second};
    const F32 inverses[] = {splat(1) / first.scale, splat(1) / second.scale};
    F32 errors[] = {splat(0), splat(0)};
    for (int64_t i = 0; i < dim_; ++i) {
      RB_UNROLL for (int g = 0; g < 2; ++g) {
        const F32 code = nearest_code((column(i) - grids[g].bias) * inverses[g]);
        const F32 miss = column(i) - fma(code, grids[g].scale, grids[g].bias);
        errors[g] = fma(miss, miss, errors[g]);
      }
    }
    best_.offer(first, errors[0]);
    best_.offer(second, errors[1]);
    return errors[1] > errors[0];
  }

  __attribute__((noinline)) Moments moments(const Grid& grid) const {
    const F32 zero = splat(0), bias = grid.bias, inverse = splat(1) / grid.scale;
    Moments sums{zero, zero, zero, zero, zero};
    for (int64_t i = 0; i < dim_; ++i) {
      const F32 position = (column(i) - bias) * inverse, code = nearest_code(position),
                residue = position - code;
      sums = {sums.code + code, fma(code, code, sums.code_code), sums.residue + residue,
              fma(code, residue, sums.code_residue), fma(residue, residue, sums.residue_residue)};
    }
    return sums;
  }

  // The least-squares grid for the codes that `start` assigns, before rounding to fp16.
  Choice fit(const Grid& start) const {
    const Moments sums = moments(start);
    const F32 count = splat(static_cast<float>(dim_));
    const F32 mean_code = sums.code / count, mean_residue = sums.residue / count;
    const F32 covariance = sums.code_residue - mean_code * sums.residue;
    const F32 slope = covariance / (sums.code_code - mean_code * sums.code);
    const F32 left = sums.residue_residue - mean_residue * sums.residue - slope * covariance;
    return {{fma(mean_residue - slope * mean_code, start.scale, start.bias),
             fma(slope, start.scale, start.scale)},
            left * start.scale * start.scale};
  }

  void scan_scales(F32 bias, F32 far_end) {
    const F32 reaching = scale_between(bias, far_end);
    const auto stretched = [&](int i) { return Grid{bias, nearest_half(reaching * splat(1 + i * 0x1p-7f))}; };
    for (int i = -12; i < 4; i += 2) try_both(stretched(i), stretched(i + 1));
  }

  const float* columns_;
  int64_t dim_;
  F32 low_ = splat(__builtin_inff()), high_ = splat(-__builtin_inff());
  Choice best_;
};

int64_t to_int4(const float* values, int64_t rows, int64_t dim, uint8_t* out, float* scratch) {
  for (int64_t first = 0; first < rows; first += kLanes) {
    const int count = static_cast<int>(lesser<int64_t>(kLanes, rows - first));
    RangeSearch search(values + first * dim, count, dim, scratch);
    const int first_refused = __builtin_ctz(~search.cover());
    if (first_refused < count) return first + first_refused;
    search.trim_greedily();
    search.refit();
    search.scan_narrow_rows();
    search.write(count, out + first * row_bytes(Format::kInt4, dim));
  }
  return -1;
}

}  // namespace

extern const Int4Kernels int4_kernels = {to_int4};

}  // namespace rb::RB_ISA
