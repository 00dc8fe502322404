#include "graph/step.h"

#include <map>

#include "base/isa.h"

namespace rb {

RB_DISPATCH_SIMD(RowKernels, row_kernels)

namespace {

std::map<std::string, StepMaker>& makers() {
  static std::map<std::string, StepMaker> all;
  return all;
}

}  // namespace

int64_t View::values_in_row() const {
  // Unsigned, since the sizes beside a zero may be anything.
  uint64_t count = 1;
  for (int64_t size : sizes) count *= size;
  return count;
}

bool View::is_dense() const {
  if (values_in_row() == 0) return true;
  int64_t stride = 1;
  for (size_t axis = sizes.size(); axis-- > 1; stride *= sizes[axis]) {
    if (sizes[axis] != 1 && strides[axis] != stride) return false;
  }
  return true;
}

View View::outer(size_t dropped) const {
  expect(dropped < sizes.size(), "a view has too few axes");
  View view = *this;
  view.sizes.resize(sizes.size() - dropped);
  view.strides.resize(sizes.size() - dropped);
  return view;
}

StepKind::StepKind(const char* name, StepMaker make) { makers()[name] = make; }

StepMaker StepKind::find(const std::string& name) { return makers().at(name); }

void expect(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

const RowKernels& active_row_kernels() { return row_kernels_for(active_isa()); }

}  // namespace rb
