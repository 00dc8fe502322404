#pragma once

#include "graph/kernels.h"

namespace rb {

// The elementwise functions of integers, and the rare ones of floats.
extern const NamedPointwise kScalarPointwise[];

// sin(x + quarter_turns * pi / 2), for an angle too wide for the vector code.
float wide_sine(double x, int quarter_turns);

}  // namespace rb
