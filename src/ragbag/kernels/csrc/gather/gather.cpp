// Plans a gather, chooses its algorithm, and shares it among threads.
#include <atomic>
#include <cstdlib>
#include <cstring>

#include "base/isa.h"
#include "base/thread_pool.h"
#include "gather/kernels.h"
#include "gather/machine.h"
#include "gather/operand.h"

namespace rb {

RB_DISPATCH_SIMD(GatherKernels, gather_kernels)

namespace {

enum Algorithm { kAuto, kSparse, kDense, kRows, kUnknown };
constexpr const char* kAlgorithmNames[] = {"auto", "sparse", "dense", "rows"};

constexpr int64_t kMaxDenseChoices = 1 << 16;
constexpr int64_t kItemsPerTask = 1 << 15;

Algorithm algorithm_named(const char* name) {
  int known = 0;
  while (known < kUnknown && std::strcmp(name, kAlgorithmNames[known]) != 0) ++known;
  return static_cast<Algorithm>(known);
}

// The result's axes, innermost first, merged wherever both the source and the index allow it.
class Walk {
 public:
  // With `by_rows`, a line runs along axes after `dim` only, and is one element long if there are none.
  Walk(const Operand& source, int dim, const Operand& index, bool by_rows) {
    plane_ = {
        source.data,       index.data,           nullptr, {}, {}, source.shape[dim], source.strides[dim],
        source.item_bytes, index.item_bytes == 8};
    int closed = 0;
    for (int axis = larger(index.ndim, 1); axis-- > 0;) {
      if (by_rows && axis == dim) {
        if (count_ == 0) axes_[count_++] = {1, 0, 0};
        closed = count_;
      }
      const Axis next{index.shape[axis], axis == dim ? 0 : source.strides[axis], index.strides[axis]};
      items_ *= next.size;
      if (next.size == 1) continue;
      Axis* inner = count_ > closed ? &axes_[count_ - 1] : nullptr;
      if (inner && next.source_stride == inner->size * inner->source_stride &&
          next.index_stride == inner->size * inner->index_stride) {
        inner->size *= next.size;
      } else {
        axes_[count_++] = next;
      }
    }
    while (count_ < 2) axes_[count_++] = {1, 0, 0};
  }

  int64_t items() const { return items_; }
  const Axis& columns() const { return axes_[0]; }
  const Plane& whole() const { return plane_; }

  // Produces items [first, stop) of the result.
  bool run(PlaneKernel kernel, int64_t first, int64_t stop, uint8_t* out) const {
    const int64_t width = axes_[0].size;
    while (first < stop) {
      Plane plane = plane_at(first);
      plane.out = out + first * plane.item_bytes;
      plane.columns.size = lesser(width - first % width, stop - first);
      const int64_t lines_left = axes_[1].size - first / width % axes_[1].size;
      plane.lines.size = plane.columns.size < width ? 1 : lesser(lines_left, (stop - first) / width);
      if (!kernel(plane)) return false;
      first += plane.lines.size * plane.columns.size;
    }
    return true;
  }

  // Samples a few lines. The kernel checks them all.
  bool seems_to_repeat() const {
    const Axis& line = axes_[0];
    if (line.index_stride == 0 || items_ == 0) return true;
    const int64_t samples = 8, lines = items_ / line.size;
    for (int64_t i = 0; i < samples; ++i) {
      const uint8_t* index = plane_at(lines / samples * i * line.size).index;
      const uint8_t* other = index + (line.size - 1 - (line.size - 1) * i / samples) * line.index_stride;
      if (std::memcmp(index, other, plane_.wide_index ? 8 : 4) != 0) return false;
    }
    return true;
  }

 private:
  Plane plane_at(int64_t item) const {
    Plane plane = plane_;
    plane.columns = axes_[0];
    plane.lines = axes_[1];
    for (int axis = 0; item > 0; item /= axes_[axis++].size) {
      plane.source += item % axes_[axis].size * axes_[axis].source_stride;
      plane.index += item % axes_[axis].size * axes_[axis].index_stride;
    }
    return plane;
  }

  Plane plane_;
  Axis axes_[kMaxAxes + 2];
  int count_ = 0;
  int64_t items_ = 1;
};

// The counts of instructions follow the kernels' loops.
double estimate_seconds(Algorithm algorithm, const Walk& walk, int lanes, const Machine& machine) {
  const Plane& plane = walk.whole();
  const Axis& columns = walk.columns();
  const double width = larger<int64_t>(columns.size, 1), choices = plane.choices;
  const double index_bytes = (plane.wide_index ? 8 : 4) / (columns.index_stride ? 1 : width);
  double an_item = 6, a_line = 15, reads = 1;
  if (algorithm == kDense) {
    const bool vectors = dense_is_vectorized(plane.item_bytes, columns, plane.wide_index) && width >= lanes;
    // Fewer ports take vector instructions than take the scalar ones of `sparse`.
    an_item = vectors ? 1.7 * (12 + 7 * choices) * std::ceil(width / lanes) / width : 8 + 6 * choices;
    if (columns.source_stride) reads = choices;
  } else if (algorithm == kRows) {
    const bool contiguous = columns.source_stride == plane.item_bytes;
    an_item = (contiguous ? 3.0 * plane.item_bytes / larger(4 * lanes, 16) : 4) + index_bytes / lanes;
    a_line = columns.index_stride ? 40 : 25;
  }
  // A line rereads the same few choices, so only the first read of each counts as traffic.
  const double bytes = plane.item_bytes * (1 + lesser(reads, 2.0)) + index_bytes;
  return machine.seconds(walk.items() * (an_item + a_line / width), walk.items() * bytes);
}

bool shapes_agree(const Operand& source, int dim, const Operand& index) {
  const int axes = larger(source.ndim, 1);
  if (larger(index.ndim, 1) != axes || dim < 0 || dim >= axes) return false;
  for (int axis = 0; axis < axes; ++axis) {
    if (axis != dim && index.shape[axis] > source.shape[axis]) return false;
  }
  return true;
}

// Returns the result and the algorithm's name; or None, and Python converts the arguments or words the
// refusal.
nb::object gather(nb::handle x, int64_t signed_dim, nb::handle positions, const char* name,
                  const Machine& machine, nb::handle thread_limit) {
  const Operand source(x), index(positions);
  if (!source.is_open() || !index.is_index() || signed_dim < -kMaxAxes || signed_dim >= kMaxAxes)
    return nb::none();
  const int dim = static_cast<int>(signed_dim + (signed_dim < 0 ? larger(source.ndim, 1) : 0));
  if (!shapes_agree(source, dim, index)) return nb::none();
  Algorithm asked = algorithm_named(name);
  if (const char* setting = asked == kAuto ? std::getenv("RAGBAG_GATHER_ALGORITHM") : nullptr;
      setting && *setting) {
    asked = algorithm_named(setting);
  }
  const bool dense_fits = source.shape[dim] <= kMaxDenseChoices;
  if (asked == kUnknown || (asked == kDense && !dense_fits)) return nb::none();

  const GatherKernels& kernels = gather_kernels_for(active_isa());
  const Walk flat(source, dim, index, false), by_rows(source, dim, index, true);
  if (flat.items() && !source.shape[dim]) return nb::none();
  const auto seconds = [&](Algorithm algorithm) {
    return estimate_seconds(algorithm, algorithm == kRows ? by_rows : flat, kernels.lanes, machine);
  };
  Algorithm chosen = asked, general = asked;
  if (asked == kAuto) {
    general = dense_fits && seconds(kDense) < seconds(kSparse) ? kDense : kSparse;
    chosen = seconds(kRows) < seconds(general) && by_rows.seems_to_repeat() ? kRows : general;
  }
  const int threads = machine.threads(seconds(chosen), thread_limit);

  uint8_t* out;
  const nb::object block = allocate(static_cast<double>(flat.items()) * source.item_bytes, &out);
  // Where the samples misled `auto`, a piece is done again. An algorithm that was asked for is never swapped.
  const auto run = [&](int64_t first, int64_t stop) {
    if (chosen == kRows && by_rows.run(kernels.rows, first, stop, out)) return true;
    return general != kRows && flat.run(general == kDense ? kernels.dense : kernels.sparse, first, stop, out);
  };
  // `rows` must see each line whole, to know that its index repeats.
  const int64_t unit = chosen == kRows ? larger<int64_t>(by_rows.columns().size, 1) : 1;
  const int64_t step = (kItemsPerTask + unit - 1) / unit * unit;
  std::atomic<bool> failed{false};
  {
    Interruptible released;
    parallel_for((flat.items() + step - 1) / step, threads, [&](int64_t task) {
      if (!failed && !run(task * step, lesser((task + 1) * step, flat.items()))) failed = true;
    });
  }
  if (failed) return nb::none();
  return nb::make_tuple(source.wrap(block, out, index.ndim, index.shape), kAlgorithmNames[chosen]);
}

const Binding binding([](nb::module_& m) {
  nb::class_<Machine>(m, "Machine").def(nb::init<double, double, double, double, nb::object>());
  m.def("vector_lanes", [] { return gather_kernels_for(active_isa()).lanes; });
  m.def("gather", gather, nb::arg().none(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(),
        nb::arg().none());
  m.attr("MAX_DENSE_CHOICES") = kMaxDenseChoices;
});

}  // namespace
}  // namespace rb
