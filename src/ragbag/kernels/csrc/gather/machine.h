// What Python has measured of this machine, and how work is turned into seconds and threads.
#pragma once

#include <cmath>

#include "base/binding.h"

namespace rb {

struct Machine {
  double instructions_per_second, cache_bytes_per_second, memory_bytes_per_second, cache_bytes;
  // Takes seconds and the caller's `threads`.
  nb::object threads_for;

  // As in kernels/cost.py: arithmetic hides partly behind memory traffic.
  double seconds(double instructions, double bytes) const {
    const double hits = lesser(1.0, cache_bytes / 2 / larger(bytes, 1.0));
    const double memory = bytes * (hits / cache_bytes_per_second + (1 - hits) / memory_bytes_per_second);
    const double compute = instructions / instructions_per_second;
    return std::sqrt(compute * compute + memory * memory);
  }

  int threads(double seconds, nb::handle limit) const {
    // Asking takes microseconds, which a call this short would feel.
    return seconds < 50e-6 ? 1 : nb::cast<int>(threads_for(seconds, limit));
  }
};

}  // namespace rb
