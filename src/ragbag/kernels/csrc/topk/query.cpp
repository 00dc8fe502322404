#include "topk/query.h"

#include <cmath>
#include <limits>

namespace rb {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

int codes_per_word(Format format) { return format == Format::kInt8 ? 4 : format == Format::kInt4 ? 8 : 0; }

}  // namespace

Query::Query(const TableView& table, const float* values, bool cosine)
    : format_(table.format),
      dim_(table.dim),
      cosine_(cosine),
      given_(values, values + dim_),
      values_((dim_ + kPartialSums - 1) / kPartialSums * kPartialSums) {
  const int codes = codes_per_word(format_);
  words_.resize(codes ? (dim_ + codes - 1) / codes * (codes / 2) : dim_);
}

void Query::prepare() {
  double largest = 0, absolute_sum = 0;
  for (int64_t i = 0; i < dim_; ++i) {
    const double value = values_[i] = given_[i];
    largest = larger(largest, std::abs(value));
    absolute_sum += std::abs(value);
    squared_norm_ += value * value;
  }
  // Validation refused what is not finite, but the caller may have changed the array since.
  if (largest == 0 || !std::isfinite(absolute_sum)) return;
  codes_per_word(format_) ? prepare_for_codes(largest, absolute_sum) : prepare_for_floats(largest);
}

// A float sum of dim products is off by at most about dim * 2^-24 * |row| * |probe|, and a row's magnitude is
// its norm. The slack is twice that, which covers the rounding of the probe, the norm and the bound.
void Query::prepare_for_floats(double largest) {
  gain_ = 1 / largest;
  for (int64_t i = 0; i < dim_; ++i) write_unaligned(&words_[i], static_cast<float>(values_[i] * gain_));
  slack_ = static_cast<float>((dim_ + 8) * 0x1p-23 * std::sqrt(squared_norm_) * gain_);
}

// With the probe cut to integers n and remainders e, a row's score is scale * sum(code * n) + bias * sum(n +
// e), off by scale * sum(code * e). A row's magnitude is |bias| + top code * |scale|, so that error is at
// most magnitude * sum(|e|). Decoding and the bound's own float operations add under 8 * 2^-24 * magnitude *
// sum(|n + e|).
void Query::prepare_for_codes(double largest, double absolute_sum) {
  const int codes = codes_per_word(format_), pairs = codes / 2;
  // Each n fits an int16, and no sum of code * n leaves an int32.
  gain_ = lesser(32767 / largest, 0x1p31 / 256 / absolute_sum);
  double sum = 0, remainders = 0;
  for (int64_t i = 0; i < dim_; ++i) {
    const double scaled = values_[i] * gain_;
    const int16_t whole = static_cast<int16_t>(scaled);
    words_[i / codes * pairs + i % pairs] |= uint32_t{static_cast<uint16_t>(whole)}
                                             << (i % codes / pairs * 16);
    sum += scaled;
    remainders += std::abs(scaled - whole);
  }
  sum_ = static_cast<float>(sum);
  slack_ = static_cast<float>(remainders + 0x1p-20 * absolute_sum * gain_);
}

Probe Query::probe() const {
  return {words_.data(), static_cast<int64_t>(words_.size()), sum_, slack_, -kInfinity, cosine_, 0};
}

float Query::threshold_for(float score) const {
  // All rows tie at zero, and those found first win.
  if (squared_norm_ == 0) return kInfinity;
  const double scaled = score * gain_ * (cosine_ ? std::sqrt(squared_norm_) : 1);
  // Lowered by more than rounding to a float can raise it.
  return static_cast<float>(lesser(scaled - std::abs(scaled) * 0x1p-22 - 0x1p-126, 0x1p126));
}

float Query::score(const ExactSums& sums) const {
  double score = sums.dot;
  if (cosine_ && score != 0) score /= std::sqrt(sums.squared_norm * squared_norm_);
  // A NaN has no order. As an infinity it ranks first, and so is refused. Adding zero clears the sign of -0.
  return std::isnan(score) ? kInfinity : static_cast<float>(score) + 0.0f;
}

}  // namespace rb
