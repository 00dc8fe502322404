// Screens a tile of rows against every probe. The tile is first transposed into a panel with one row in each
// lane, so that no sum crosses lanes and all probes share the unpacking. query.cpp derives the error bound.
#include "simd/rows.h"
#include "topk/kernels.h"
#include "topk/vec_words.h"

namespace rb::RB_ISA {
namespace {

constexpr int kTileVectors = 4;
constexpr int kTileRows = kTileVectors * kLanes;
constexpr int64_t kPrefetchBytes = 3072;
// Between these, no product in the screen overflows, and what underflows is far below the slack.
constexpr float kLeastMagnitude = 0x1p-40f, kGreatestMagnitude = 0x1p40f;

// What the screen knows of kLanes rows, besides their panel.
struct RowFacts {
  F32 scale, bias;
  // Infinite for a row too large to screen.
  F32 magnitude;
  F32 least_norm, greatest_norm;

  RB_INLINE void set_magnitude(F32 size) {
    magnitude =
        select(splat(kGreatestMagnitude) > size, max(size, splat(kLeastMagnitude)), splat(__builtin_inff()));
  }
  RB_INLINE void set_norm(F32 squared, F32 error) {
    least_norm = sqrt(max(squared - error, splat(0)));
    greatest_norm = sqrt(squared + error);
  }
};

RB_INLINE void prefetch_ahead(const uint8_t* from, int64_t bytes) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(from) + larger(kPrefetchBytes, bytes);
  for (int64_t at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(reinterpret_cast<void*>(start + at));
}

// Calls use(words) for each chunk of kLanes rows, with zeros after their first `bits`.
template <class Use>
RB_INLINE void for_each_chunk(const uint8_t* rows, int64_t stride, int64_t bits, const Use& use) {
  I32 words[4];
  for (; bits >= 8 * kChunkBytes; bits -= 8 * kChunkBytes, rows += kChunkBytes) {
    transpose_chunk(rows, stride, words);
    use(words);
  }
  if (bits == 0) return;
  transpose_chunk(rows, stride, words);
  RB_UNROLL for (int w = 0; w < 4; ++w) {
    const int64_t kept = lesser<int64_t>(larger<int64_t>(bits - 32 * w, 0), 32);
    words[w] = words[w] & splat_int(static_cast<int32_t>((uint64_t{1} << kept) - 1));
  }
  use(words);
}

RB_INLINE void unpack_floats(const uint8_t* rows, int64_t dim, bool needs_norms, float* panel,
                             RowFacts& facts) {
  FloatSums squares[4];
  for_each_chunk(rows, 4 * dim, 32 * dim, [&](const I32(&words)[4]) __attribute__((always_inline)) {
    RB_UNROLL for (int w = 0; w < 4; ++w, panel += kTileRows) {
      store(panel, words[w]);
      squares[w].add(words[w], words[w]);
    }
  });
  const F32 squared = (squares[0].total() + squares[1].total()) + (squares[2].total() + squares[3].total());
  facts.set_magnitude(sqrt(squared));
  if (needs_norms) facts.set_norm(squared, facts.magnitude * facts.magnitude * splat((dim + 16) * 0x1p-23f));
}

// A finite half in the low bits of each word. Subnormal floats are avoided, since Intel is slow at them.
RB_INLINE F32 widen_halves(I32 words) {
  const I32 size = words & splat_int(0x7fff), sign = shift_left<16>(words & splat_int(0x8000));
  const F32 normal = bits_as_float(shift_left<13>(size) + splat_int(0x38000000));
  const F32 widened = select(splat(0x400) > to_float(size), to_float(size) * splat(0x1p-24f), normal);
  return bits_as_float(bits_of(widened) | sign);
}

template <Format kFormat>
RB_INLINE void read_scale_and_bias(const uint8_t* rows, int64_t stride, RowFacts& facts) {
  I32 words[4];
  transpose_chunk(rows + stride - row_bytes(kFormat, 0), stride, words);
  facts.scale = kFormat == Format::kInt8 ? bits_as_float(words[0]) : widen_halves(words[0]);
  facts.bias = kFormat == Format::kInt8 ? bits_as_float(words[1]) : widen_halves(shift_right<16>(words[0]));
  facts.set_magnitude(abs(facts.bias) + abs(facts.scale) * splat(kFormat == Format::kInt8 ? 255 : 15));
}

// A word of n codes gives n / 2 steps, and step j pairs code j with code j + n / 2.
template <Format kFormat, bool kNeedsNorms>
RB_INLINE void unpack_codes(const uint8_t* rows, int64_t dim, float* panel, RowFacts& facts) {
  const int64_t stride = row_bytes(kFormat, dim);
  PairSums codes, squares;
  const auto emit = [&](I32 pairs) __attribute__((always_inline)) {
    store(panel, pairs);
    panel += kTileRows;
    if constexpr (kNeedsNorms) {
      codes.add(pairs, splat_int(0x00010001));
      squares.add(pairs, pairs);
    }
  };
  const int64_t bits = dim * (kFormat == Format::kInt8 ? 8 : 4);
  for_each_chunk(rows, stride, bits, [&](const I32(&words)[4]) __attribute__((always_inline)) {
    RB_UNROLL for (const I32 word : words) {
      if constexpr (kFormat == Format::kInt8) {
        emit(word & splat_int(0x00ff00ff));
        emit(high_bytes(word));
      } else {
        const I32 nibbles = splat_int(0x000f000f);
        emit(word & nibbles);
        emit(shift_right<4>(word) & nibbles);
        emit(shift_right<8>(word) & nibbles);
        emit(shift_right<12>(word) & nibbles);
      }
    }
  });
  read_scale_and_bias<kFormat>(rows, stride, facts);
  if constexpr (kNeedsNorms) {
    const F32 scale = facts.scale, bias = facts.bias, count = splat(static_cast<float>(dim));
    const F32 squared =
        scale * scale * squares.total() + bias * ((scale + scale) * codes.total() + bias * count);
    facts.set_norm(squared, facts.magnitude * facts.magnitude * count * splat(0x1p-20f));
  }
}

template <bool kCodes>
struct SumsOf {
  using Type = FloatSums;
};
template <>
struct SumsOf<true> {
  using Type = PairSums;
};

// Screens kVectors vectors of the tile, from `first` on, against kProbes probes.
template <bool kCodes, int kVectors, int kProbes>
RB_INLINE uint64_t screen_block(const float* panel, const RowFacts* facts, int first, Probe* probes) {
  typename SumsOf<kCodes>::Type sums[kProbes][kVectors];
  panel += first * kLanes;
  for (int64_t step = 0; step < probes->steps; ++step, panel += kTileRows) {
    RB_UNROLL for (int p = 0; p < kProbes; ++p) {
      const I32 word = splat_int(static_cast<int32_t>(probes[p].words[step]));
      RB_UNROLL for (int v = 0; v < kVectors; ++v) sums[p][v].add(load_int(panel + v * kLanes), word);
    }
  }
  uint64_t any = 0;
  RB_UNROLL for (int p = 0; p < kProbes; ++p) {
    Probe& probe = probes[p];
    uint64_t dropped = 0;
    RB_UNROLL for (int v = 0; v < kVectors; ++v) {
      const RowFacts& rows = facts[first + v];
      F32 bound = sums[p][v].total(), limit = splat(probe.threshold);
      if constexpr (kCodes) bound = fma(bound, rows.scale, rows.bias * splat(probe.sum));
      bound = fma(rows.magnitude, splat(probe.slack), bound);
      if (probe.cosine) limit = limit * (probe.threshold < 0 ? rows.greatest_norm : rows.least_norm);
      // A NaN on either side keeps the row.
      dropped |= uint64_t{mask_bits(limit > bound)} << (v * kLanes);
    }
    const uint64_t kept = (~dropped & (~uint64_t{0} >> (64 - kVectors * kLanes))) << (first * kLanes);
    probe.survivors = first ? probe.survivors | kept : kept;
    any |= kept;
  }
  return any;
}

template <bool kCodes>
__attribute__((noinline)) bool screen_panel(const Screen& screen, const RowFacts* facts) {
  uint64_t any = 0;
  Probe *probe = screen.probes, *end = probe + screen.probe_count;
  for (; end - probe >= 4; probe += 4) {
    for (int first = 0; first < kTileVectors; first += 2) {
      any |= screen_block<kCodes, 2, 4>(screen.scratch, facts, first, probe);
    }
  }
  for (; probe < end; ++probe) any |= screen_block<kCodes, kTileVectors, 1>(screen.scratch, facts, 0, probe);
  return any != 0;
}

template <Format kFormat>
bool screen_as(const Screen& screen, const uint8_t* tile) {
  constexpr bool kCodes = kFormat == Format::kInt8 || kFormat == Format::kInt4;
  const int64_t dim = screen.dim, stride = row_bytes(kFormat, dim);
  RowFacts facts[kTileVectors];
  for (int v = 0; v < kTileVectors; ++v) {
    const uint8_t* rows = tile + v * kLanes * stride;
    float* panel = screen.scratch + v * kLanes;
    prefetch_ahead(rows, kLanes * stride);
    if constexpr (kFormat == Format::kFp16) {
      float* widened = screen.scratch + kTileRows * (dim + 32);
      decode_row_as<kFormat>({rows, 1, kLanes * dim, kLanes * stride, kFormat}, 0, widened);
      rows = reinterpret_cast<const uint8_t*>(widened);
    }
    if constexpr (!kCodes) {
      unpack_floats(rows, dim, screen.needs_norms, panel, facts[v]);
    } else if (screen.needs_norms) {
      unpack_codes<kFormat, true>(rows, dim, panel, facts[v]);
    } else {
      unpack_codes<kFormat, false>(rows, dim, panel, facts[v]);
    }
  }
  return screen_panel<kCodes>(screen, facts);
}

bool screen_tile(const Screen& screen, const uint8_t* tile) {
  switch (screen.format) {
    case Format::kFp32:
      return screen_as<Format::kFp32>(screen, tile);
    case Format::kFp16:
      return screen_as<Format::kFp16>(screen, tile);
    case Format::kInt8:
      return screen_as<Format::kInt8>(screen, tile);
    default:
      return screen_as<Format::kInt4>(screen, tile);
  }
}

// The product of two floats is exact in a double, and cannot overflow or underflow there.
template <class Factor>
RB_INLINE double sum_products(const float* row, const Factor* other, int64_t dim) {
  double sums[kPartialSums] = {};
  for (int64_t column = 0; column < dim; column += kPartialSums) {
    _Pragma("GCC unroll 1") for (int i = 0; i < kPartialSums; ++i) {
      sums[i] += double{row[column + i]} * double{other[column + i]};
    }
  }
  return ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]));
}

ExactSums exact_sums(const TableView& table, int64_t row, const double* query, bool with_norm,
                     float* decoded) {
  decode_row(table, row, decoded);
  return {sum_products(decoded, query, table.dim), with_norm ? sum_products(decoded, decoded, table.dim) : 0};
}

}  // namespace

extern const TopKKernels top_k_kernels = {kTileRows, screen_tile, exact_sums};

}  // namespace rb::RB_ISA
