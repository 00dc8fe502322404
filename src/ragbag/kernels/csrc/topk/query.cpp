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
  const int64_t stored_words = codes ? (dim_ + codes - 1) / codes : dim_, planes = codes ? codes / 2 : 1;
  plane_words_ = round_up(stored_words, kMaxLanes);
  words_.resize(planes * stored_words);
  planes_.resize(planes * plane_words_);
  if (format_ == Format::kInt8) digits_.resize(2 * plane_words_);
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
  if (!std::isfinite(absolute_sum)) slack_ = kInfinity;
  if (largest == 0 || !std::isfinite(absolute_sum)) return;
  codes_per_word(format_) ? prepare_for_codes(largest, absolute_sum) : prepare_for_floats(largest);
  const size_t planes = planes_.size() / plane_words_;
  for (size_t plane = 0; plane < planes; ++plane) {
    uint32_t* to = &planes_[plane * plane_words_];
    for (size_t step = plane; step < words_.size(); step += planes) *to++ = words_[step];
  }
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
// most magnitude * sum(|e|). Decoding and the bound's own float operations add under 16 * 2^-24 * magnitude *
// sum(|n + e|).
void Query::prepare_for_codes(double largest, double absolute_sum) {
  const int codes = codes_per_word(format_), pairs = codes / 2;
  // Each n fits an int16 and two signed digits, and no sum of code * n leaves an int32.
  gain_ = lesser(127 * 256 / largest, 0x1p31 / 256 / absolute_sum);
  double sum = 0, remainders = 0;
  for (int64_t i = 0; i < dim_; ++i) {
    const double scaled = values_[i] * gain_;
    const int16_t whole = static_cast<int16_t>(scaled);
    words_[i / codes * pairs + i % pairs] |= uint32_t{static_cast<uint16_t>(whole)}
                                             << (i % codes / pairs * 16);
    if (!digits_.empty()) {
      int8_t* high = reinterpret_cast<int8_t*>(digits_.data()) + i;
      *high = static_cast<int8_t>((whole + 128) >> 8);
      high[4 * plane_words_] = static_cast<int8_t>(whole - 256 * *high);
    }
    sum += scaled;
    remainders += std::abs(scaled - whole);
  }
  sum_ = static_cast<float>(sum);
  slack_ = static_cast<float>(remainders + 0x1p-19 * absolute_sum * gain_);
}

Probe Query::probe() const {
  // A gain that a float cannot hold is given as infinite, which leaves rows with a bias unbounded.
  const float gain = gain_ > 0x1p-120 && gain_ < 0x1p120 ? static_cast<float>(gain_) : kInfinity;
  const int64_t steps = words_.size();
  return {words_.data(), steps, planes_.data(), plane_words_, digits_.data(), gain, sum_, slack_, -kInfinity,
          cosine_,       {}};
}

double Query::bound_scale() const { return cosine_ ? gain_ * std::sqrt(squared_norm_) : gain_; }

float Query::threshold_for(float score) const {
  // Whatever lies above the next float down may round to `score`.
  const double scaled = std::nextafter(score, -kInfinity) * bound_scale();
  // Lowered by more than rounding to a float can raise it.
  const double lowered = scaled - std::abs(scaled) * 0x1p-22 - 0x1p-126;
  return std::isnan(lowered) ? -kInfinity : static_cast<float>(lesser(lowered, 0x1p126));
}

float Query::least_score(float lower) const { return static_cast<float>(lower / bound_scale()); }

float Query::score(const ExactSums& sums, float bias) const {
  double score = sums.dot + bias;
  if (cosine_ && score != 0) score /= std::sqrt(sums.squared_norm * squared_norm_);
  // A NaN has no order. As an infinity it ranks first, and so is refused. Adding zero clears the sign of -0.
  return std::isnan(score) ? kInfinity : static_cast<float>(score) + 0.0f;
}

}  // namespace rb
