#include "matmul/matrix.h"

#include <cstring>
#include <vector>

#include "base/isa.h"
#include "base/thread_pool.h"

namespace rb {

RB_DISPATCH_SIMD(Fp32Products, fp32_products)
RB_DISPATCH_DOT(Int8Products, int8_products)

namespace {

// With less of a matrix than this, a thread saves less than it costs to pass rows between cores.
constexpr int64_t kWeightBytesPerThread = 1 << 18;

// With fewer inputs or outputs, measuring a row's norms costs about what short sums save.
constexpr int64_t kShortSumsSize = 128;

int64_t lanes() { return fp32_products_for(active_isa()).lanes; }

// Fills the panels with word_at(output, word), and their spare columns with `zero`. Returns their number.
template <class WordAt>
int64_t fill_panels(int32_t* packed, int64_t outputs, int64_t words, int32_t zero, const WordAt& word_at) {
  const int64_t width = kPanelVectors * lanes(), columns = round_up(outputs, lanes());
  for (int64_t first = 0; first < outputs; first += width) {
    for (int64_t word = 0; word < words; ++word) {
      for (int64_t output = first; output < lesser(first + width, columns); ++output)
        *packed++ = output < outputs ? word_at(output, word) : zero;
    }
  }
  return round_up(outputs, width) / width;
}

// A group's low 16-bit sum takes the first two codes of each of its words, and its high sum the last two.
void fill_norm_limits(int32_t* limits, const int8_t* codes, int64_t outputs, int64_t depth) {
  const int64_t words = code_words(depth), groups = words / kGroupWords;
  std::vector<int32_t> largest(2 * groups, 1), squares(4 * words);
  for (int64_t output = 0; output < outputs; ++output) {
    for (int64_t i = 0; i < depth; ++i) squares[i] = codes[output * depth + i] * codes[output * depth + i];
    for (int64_t half = 0; half < 2; ++half) {
      for (int64_t group = 0; group < groups; ++group) {
        const int32_t* first = &squares[2 * half * words + group * kGroupWords];
        int32_t norm = 0;
        for (int i = 0; i < kGroupWords; ++i) norm += first[i] + first[words + i];
        largest[2 * group + half] = larger(largest[2 * group + half], norm);
      }
    }
  }
  // All ones is no limit. A row's norms saturate there, so a real limit stays below it.
  std::memset(limits, 0xff, 4 * plane_words(depth));
  for (int64_t group = 0; group < groups; ++group) {
    const auto limit = [&](int half) {
      return uint32_t(lesser(32767 * 32767 / largest[2 * group + half], 0xfffe));
    };
    limits[group * kGroupWords + 1] = static_cast<int32_t>(limit(0) | limit(1) << 16);
  }
}

}  // namespace

int64_t Matrix::storage_bytes(int64_t outputs, int64_t depth, bool int8) {
  return 4 * round_up(outputs, lanes()) * (int8 ? code_words(depth) + 2 : depth) +
         4 * int8 * plane_words(depth);
}

Matrix Matrix::pack(void* storage, const float* weights, int64_t outputs, int64_t depth) {
  int32_t* words = static_cast<int32_t*>(storage);
  const int64_t panels = fill_panels(words, outputs, depth, 0, [&](int64_t output, int64_t word) {
    return read_unaligned<int32_t>(weights + output * depth + word);
  });
  Matrix matrix;
  matrix.view_ = {words, nullptr, nullptr, depth, outputs, nullptr};
  matrix.kernels_ = fp32_products_for(active_isa()).kernels;
  matrix.panels_ = panels;
  return matrix;
}

Matrix Matrix::pack(void* storage, const int8_t* codes, const float* scales, int64_t outputs, int64_t depth,
                    bool reduce_range) {
  const Int8Products& products = int8_products_for(active_isa());
  const int64_t columns = round_up(outputs, lanes()), count = code_words(depth);
  float *packed_scales = static_cast<float*>(storage), *sums = packed_scales + columns;
  std::memset(storage, 0, 8 * columns);
  std::memcpy(packed_scales, scales, 4 * outputs);
  for (int64_t output = 0; output < outputs; ++output) {
    int64_t sum = 0;
    for (int64_t i = 0; i < depth; ++i) sum += codes[output * depth + i];
    sums[output] = static_cast<float>(sum);
  }
  int32_t* words = reinterpret_cast<int32_t*>(sums + columns);
  const int32_t zero = static_cast<int32_t>(0x01010101u * products.weight_offset);
  const int64_t panels = fill_panels(words, outputs, count, zero, [&](int64_t output, int64_t word) {
    uint8_t bytes[4];
    for (int64_t i = 0, input = word; i < 4; ++i, input += count)
      bytes[i] =
          static_cast<uint8_t>((input < depth ? codes[output * depth + input] : 0) + products.weight_offset);
    return read_unaligned<int32_t>(bytes);
  });
  Matrix matrix;
  matrix.view_ = {words, packed_scales, sums, depth, outputs, nullptr};
  matrix.kernels_ = reduce_range ? products.reduced_range : products.full_range;
  if (matrix.kernels_.uses_norm_limits && lesser(outputs, depth) >= kShortSumsSize &&
      count % kGroupWords == 0) {
    int32_t* limits = words + columns * count;
    fill_norm_limits(limits, codes, outputs, depth);
    matrix.view_.norm_limits = limits;
  }
  matrix.panels_ = panels;
  return matrix;
}

void Matrix::multiply(const Operands& operands, int threads) const {
  const int64_t bytes = outputs() * depth() * (is_int8() ? 1 : 4), panels = panels_;
  const int64_t shares = lesser<int64_t>(threads, bytes / kWeightBytesPerThread);
  if (shares < 2) return kernels_.multiply({operands, view_, 0, panels});
  parallel_for(shares, threads, [&](int64_t share) {
    kernels_.multiply({operands, view_, panels * share / shares, panels * (share + 1) / shares});
  });
}

}  // namespace rb
