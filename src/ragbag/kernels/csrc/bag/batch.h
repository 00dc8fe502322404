// From requests to segments, and from segments to tasks for the thread pool.
#pragma once

#include <vector>

#include "bag/kernels.h"

namespace rb {

struct Seconds {
  double compute = 0, memory = 0;
};

struct PlannedFeature {
  TableView table;
  Pooling pooling;
  int64_t padding_id;
  bool weighted;
  Seconds per_id, per_bag;
};

// What all requests for the same features share.
struct BagPlan {
  std::vector<PlannedFeature> features;
  bool skip_out_of_range;
};

class BagRequest {
 public:
  // Checks the lengths and the weights. Ids are checked by ids_in_range, and again as they are used.
  BagRequest(const BagPlan& plan, IntView ids, int64_t id_count, IntView lengths, int64_t length_count,
             const float* weights);

  bool valid() const { return valid_; }
  bool ids_in_range() const;
  Seconds seconds() const { return seconds_; }
  int64_t out_size() const { return out_size_; }
  std::vector<int64_t> unpooled_rows() const;

  // Writes each request's result to its own `outs`, laid out as LookupLayout says. Returns the requests that
  // held an id out of range and do not skip such ids.
  static std::vector<size_t> run(const std::vector<const BagRequest*>& requests,
                                 const std::vector<float*>& outs, int threads);

 private:
  const BagPlan& plan_;
  std::vector<Segment> segments_;  // one a feature
  std::vector<int64_t> out_offsets_;
  Seconds seconds_;
  int64_t out_size_ = 0;
  bool valid_ = false;
};

}  // namespace rb
