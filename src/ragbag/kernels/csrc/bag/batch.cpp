#include "bag/batch.h"

#include "bag/pooling.h"
#include "base/isa.h"
#include "base/thread_pool.h"

namespace rb {

RB_DISPATCH_SIMD(BagKernels, bag_kernels)

namespace {

// Several tasks a thread, so that a late or slow one leaves little to wait for.
constexpr int kTasksPerThread = 8;

double weight_of(Seconds seconds) { return seconds.compute + seconds.memory; }

}  // namespace

BagRequest::BagRequest(const BagPlan& plan, IntView ids, int64_t id_count, IntView lengths,
                       int64_t length_count, const float* weights)
    : plan_(plan) {
  const BagKernels& kernels = bag_kernels_for(active_isa());
  const int64_t batch = length_count / int64_t(plan.features.size());
  int64_t width = 0;
  for (const PlannedFeature& feature : plan.features) {
    if (feature.pooling != Pooling::kNone) width += feature.table.dim;
  }
  out_size_ = batch * width;
  segments_.reserve(plan.features.size());
  out_offsets_.reserve(plan.features.size());
  int64_t first_id = 0, column = 0;
  for (const PlannedFeature& feature : plan.features) {
    bool all_ones;
    const int64_t count = kernels.sum_lengths(lengths, batch, id_count - first_id, &all_ones);
    if (count < 0) return;
    const bool pooled = feature.pooling != Pooling::kNone;
    const int64_t bags = pooled ? batch : count, dim = feature.table.dim;
    segments_.push_back({feature.table, feature.pooling, feature.padding_id, ids.from(first_id), count,
                         pooled && !all_ones ? lengths : IntView{}, bags,
                         weights && feature.weighted ? weights + first_id : nullptr, nullptr,
                         pooled ? width : dim, false});
    out_offsets_.push_back(pooled ? column : out_size_);
    (pooled ? column : out_size_) += pooled ? dim : count * dim;
    seconds_.compute += count * feature.per_id.compute + bags * feature.per_bag.compute;
    seconds_.memory += count * feature.per_id.memory + bags * feature.per_bag.memory;
    first_id += count;
    lengths = lengths.from(batch);
  }
  valid_ = first_id == id_count && (!weights || kernels.all_finite(weights, id_count));
}

bool BagRequest::ids_in_range() const {
  if (plan_.skip_out_of_range) return true;
  const BagKernels& kernels = bag_kernels_for(active_isa());
  for (const Segment& segment : segments_) {
    if (!kernels.all_below(segment.ids, segment.id_count, segment.table.rows)) return false;
  }
  return true;
}

std::vector<int64_t> BagRequest::unpooled_rows() const {
  std::vector<int64_t> rows;
  for (const Segment& segment : segments_) {
    if (segment.pooling == Pooling::kNone) rows.push_back(segment.id_count);
  }
  return rows;
}

std::vector<size_t> BagRequest::run(const std::vector<const BagRequest*>& requests,
                                    const std::vector<float*>& outs, int threads) {
  const BagKernels& kernels = bag_kernels_for(active_isa());
  double total = 0;
  size_t features = 0;
  for (const BagRequest* request : requests) {
    total += weight_of(request->seconds_);
    features += request->segments_.size();
  }
  const int tasks = threads > 1 && total > 0 ? threads * kTasksPerThread : 1;
  const double share = total / tasks;

  // A bag is never split, which is what keeps the bits the same on any number of threads.
  std::vector<Segment> segments;
  segments.reserve(features + tasks);
  std::vector<size_t> task_starts{0}, request_ends;
  double room = share;
  for (size_t r = 0; r < requests.size(); ++r) {
    const BagRequest& request = *requests[r];
    for (size_t f = 0; f < request.segments_.size(); ++f) {
      Segment rest = request.segments_[f];
      if (rest.bag_count == 0) continue;
      rest.out = outs[r] + request.out_offsets_[f];
      if (tasks > 1) {
        const PlannedFeature& feature = request.plan_.features[f];
        const double per_bag =
            weight_of(feature.per_bag) + weight_of(feature.per_id) * rest.id_count / rest.bag_count;
        while (rest.bag_count > 0 && rest.bag_count * per_bag > room) {
          const int64_t bags = lesser(int64_t(larger(room, 0.0) / per_bag) + 1, rest.bag_count);
          segments.push_back(take_front(rest, bags, kernels));
          task_starts.push_back(segments.size());
          room = share;
        }
        room -= rest.bag_count * per_bag;
      }
      if (rest.bag_count > 0) segments.push_back(rest);
    }
    request_ends.push_back(segments.size());
  }
  task_starts.push_back(segments.size());

  parallel_for(task_starts.size() - 1, threads, [&](int64_t task) {
    pool_segments(kernels, segments.data() + task_starts[task], task_starts[task + 1] - task_starts[task]);
  });

  std::vector<size_t> refused;
  for (size_t r = 0, s = 0; r < requests.size(); ++r) {
    bool met_bad_id = false;
    for (; s < request_ends[r]; ++s) met_bad_id |= segments[s].met_bad_id;
    if (met_bad_id && !requests[r]->plan_.skip_out_of_range) refused.push_back(r);
  }
  return refused;
}

}  // namespace rb
