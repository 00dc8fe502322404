// One query, prepared for both stages of a search.
#pragma once

#include <vector>

#include "topk/kernels.h"

namespace rb {

class Query {
 public:
  // Allocates, and does no arithmetic: prepare() does that, in a task.
  Query(const TableView& table, const float* values, bool cosine);
  void prepare();

  const double* values() const { return values_.data(); }
  bool cosine() const { return cosine_; }
  bool is_zero() const { return squared_norm_ == 0; }
  // With a threshold that keeps every row, and no room for candidates.
  Probe probe() const;
  // The probe's threshold that drops only rows which score below `score`, so not those that tie.
  float threshold_for(float score) const;
  // The least score of a row whose lower bound is this.
  float least_score(float lower) const;
  float score(const ExactSums& sums, float bias) const;

 private:
  void prepare_for_floats(double largest);
  void prepare_for_codes(double largest, double absolute_sum);
  double bound_scale() const;

  Format format_;
  int64_t dim_;
  bool cosine_;
  std::vector<float> given_;
  std::vector<double> values_;
  std::vector<uint32_t> words_, planes_, digits_;
  int64_t plane_words_;
  double squared_norm_ = 0;
  // A probe is the query times this.
  double gain_ = 1;
  float sum_ = 0, slack_ = 0;
};

}  // namespace rb
