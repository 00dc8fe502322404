// Pools segments of any size, in runs that are short enough for the call to stop between them.
#pragma once

#include "bag/kernels.h"

namespace rb {

// Removes the first `bags` bags from `segment` and returns them.
Segment take_front(Segment& segment, int64_t bags, const BagKernels& kernels);

// As kernels.pool, but it may throw what check_stop does.
void pool_segments(const BagKernels& kernels, Segment* segments, int64_t count);

}  // namespace rb
