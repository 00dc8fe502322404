// Takes a group of sequences through consecutive layers in one direction.
#pragma once

#include "recurrent/network.h"

namespace rb {

constexpr int64_t kMaxGroup = 32;

struct Sweep {
  int64_t first_layer, end_layer, direction;
  // The steps of the layer below and for the layer above, sequence after sequence. Where these are null,
  // the jobs' inputs and outputs take their place.
  const float* below;
  float* above;
  int threads;
};

// Returns false if there is no memory for its scratch, whose size does not depend on the lengths.
bool run_sweep(const Network& network, const Group& group, const Sweep& sweep);

}  // namespace rb
