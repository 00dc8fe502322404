#include "bag/pooling.h"

#include "base/watch.h"

namespace rb {
namespace {

// Some milliseconds of work.
constexpr int64_t kValuesPerRun = 1 << 24;

// Even the narrowest row costs a cache line.
int64_t values_in(const Segment& segment) {
  return (segment.id_count + segment.bag_count) * larger<int64_t>(segment.table.dim, 16);
}

void pool_in_runs(const BagKernels& kernels, Segment& whole) {
  for (Segment rest = whole; rest.bag_count > 0;) {
    Segment run, after;
    int64_t bags = rest.bag_count / (values_in(rest) / kValuesPerRun + 1) + 1;
    for (bags = lesser(bags, rest.bag_count);; bags /= 2) {
      run = take_front(after = rest, bags, kernels);
      if (bags == 1 || values_in(run) <= 2 * kValuesPerRun) break;
    }
    if (values_in(run) <= 2 * kValuesPerRun) {
      kernels.pool(&run, 1);
    } else {
      kernels.pool_long_bag(run, should_stop);
    }
    check_stop();
    whole.met_bad_id |= run.met_bad_id;
    rest = after;
  }
}

}  // namespace

Segment take_front(Segment& segment, int64_t bags, const BagKernels& kernels) {
  bool all_ones;
  const int64_t sum = segment.lengths.data
                          ? kernels.sum_lengths(segment.lengths, bags, segment.id_count, &all_ones)
                          : lesser(bags, segment.id_count);
  Segment front = segment;
  front.bag_count = bags;
  front.id_count = larger<int64_t>(sum, 0);
  segment.bag_count -= bags;
  segment.id_count -= front.id_count;
  segment.ids = segment.ids.from(front.id_count);
  if (segment.lengths.data) segment.lengths = segment.lengths.from(bags);
  if (segment.weights) segment.weights += front.id_count;
  segment.out += bags * segment.out_stride;
  return front;
}

void pool_segments(const BagKernels& kernels, Segment* segments, int64_t count) {
  int64_t first = 0, values = 0;
  for (int64_t s = 0; s < count; ++s) {
    if ((values += values_in(segments[s])) <= kValuesPerRun) continue;
    kernels.pool(segments + first, s - first);
    pool_in_runs(kernels, segments[s]);
    first = s + 1, values = 0;
  }
  kernels.pool(segments + first, count - first);
}

}  // namespace rb
