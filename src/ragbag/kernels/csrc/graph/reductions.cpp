// Steps that work along one axis, which the compiler has made the last of each view.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "graph/nest.h"

namespace rb {
namespace {

// softmax, layer_norm and sum, on rows whose values lie side by side.
class AlongRows : public Step {
 public:
  explicit AlongRows(const StepSpec& spec) : nest_(spec.views, 1), width_(Line(spec.views[1]).size) {
    const std::string& name = spec.names.at(0);
    const RowKernels& kernels = active_row_kernels();
    const Line out(spec.views[0]), in(spec.views[1]);
    expect(out.stride == 1 && in.stride == 1 && out.size == (name == "sum" ? 1 : width_),
           "the rows do not fit");
    if (name == "layer_norm") {
      const int32_t eps_bits = static_cast<int32_t>(spec.numbers.at(0));
      kernel_ = [&kernels, eps = read_unaligned<float>(&eps_bits)](const Block& block) {
        kernels.layer_norm(block, eps);
      };
    } else {
      kernel_ = name == "sum" ? kernels.sum_rows : kernels.softmax;
    }
  }

  void run(Tile& tile) const override {
    nest_.each_run(tile, [&](const Run<2>& run) {
      kernel_({run.at(0), run.strides[0], run.at(1), run.strides[1], run.count, width_});
    });
  }

 private:
  Nest<2> nest_;
  int64_t width_;
  std::function<void(const Block&)> kernel_;
};

// Sums along the last axis but one.
class SumColumns : public Step {
 public:
  explicit SumColumns(const StepSpec& spec)
      : nest_(spec.views, 2), rows_(spec.views[1], 1), width_(spec.views[1]) {
    const Line out(spec.views[0]);
    expect(out.stride == 1 && width_.stride == 1 && out.size == width_.size, "the columns do not fit");
  }

  void run(Tile& tile) const override {
    nest_.each_run(tile, [&](const Run<2>& run) {
      for (int64_t i = 0; i < run.count; ++i)
        kernels_.sum_columns({run.at(0, i), 0, run.at(1, i), rows_.stride, rows_.size, width_.size});
    });
  }

 private:
  Nest<2> nest_;
  Line rows_, width_;
  const RowKernels& kernels_ = active_row_kernels();
};

// The rarer ones go a value at a time, at any stride.
template <class T>
struct Values {
  T* data;
  Line line;

  T& operator[](int64_t i) const { return data[i * line.stride]; }
};

// In torch's order a NaN is the largest value.
template <class T>
bool precedes(T a, T b) {
  return a == a && !(b <= a);
}

template <class T, bool kLargest>
int64_t position_of_extreme(Values<T> in) {
  int64_t best = 0;
  for (int64_t i = 0; i < in.line.size; ++i) {
    if (in[i] != in[i]) return i;
    if (kLargest ? in[i] > in[best] : in[i] < in[best]) best = i;
  }
  return best;
}

template <class T, bool kLargest>
void extreme(Values<T> out, Values<T> in) {
  out[0] = in[position_of_extreme<T, kLargest>(in)];
}

template <class T, bool kLargest>
void arg_extreme(Values<int64_t> out, Values<T> in) {
  out[0] = position_of_extreme<T, kLargest>(in);
}

// Floats add up in double, as torch's running sums do, and integers wrap.
template <class T, bool kProduct, bool kRunning>
void accumulate(Values<T> out, Values<T> in) {
  using Total = std::conditional_t<std::is_integral_v<T>, uint64_t, double>;
  Total total = kProduct;
  for (int64_t i = 0; i < in.line.size; ++i) {
    total = kProduct ? total * Total(in[i]) : total + Total(in[i]);
    if (kRunning) out[i] = T(total);
  }
  if (!kRunning) out[0] = T(total);
}

template <class T, bool kDescending>
void argsort(Values<int64_t> out, Values<T> in) {
  std::vector<int64_t> order(in.line.size);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) {
    return kDescending ? precedes(in[b], in[a]) : precedes(in[a], in[b]);
  });
  for (int64_t i = 0; i < in.line.size; ++i) out[i] = order[i];
}

template <class Out, class In>
class AlongLines : public Step {
 public:
  using Kernel = void (*)(Values<Out>, Values<In>);

  AlongLines(const StepSpec& spec, Kernel kernel, bool keeps_size)
      : nest_(spec.views, 1), out_(spec.views[0]), in_(spec.views[1]), kernel_(kernel) {
    expect(spec.views[0].item_bytes == sizeof(Out) && out_.size == (keeps_size ? in_.size : 1),
           "the lines do not fit");
  }

  void run(Tile& tile) const override {
    nest_.each_run(tile, [&](const Run<2>& run) {
      for (int64_t i = 0; i < run.count; ++i) {
        if (in_.size >= kRowsBetweenChecks) check_stop();
        kernel_({run.at<Out>(0, i), out_}, {run.at<In>(1, i), in_});
      }
    });
  }

 private:
  Nest<2> nest_;
  Line out_, in_;
  Kernel kernel_;
};

template <class T>
std::unique_ptr<Step> along_lines_of(const StepSpec& spec) {
  const std::string& name = spec.names.at(0);
  const auto values = [&](auto kernel, bool keeps_size) {
    return std::make_unique<AlongLines<T, T>>(spec, kernel, keeps_size);
  };
  const auto positions = [&](auto kernel, bool keeps_size) {
    return std::make_unique<AlongLines<int64_t, T>>(spec, kernel, keeps_size);
  };
  if (name == "sum") return values(accumulate<T, false, false>, false);
  if (name == "prod") return values(accumulate<T, true, false>, false);
  if (name == "running sum") return values(accumulate<T, false, true>, true);
  if (name == "running prod") return values(accumulate<T, true, true>, true);
  if (name == "ascending") return positions(argsort<T, false>, true);
  if (name == "descending") return positions(argsort<T, true>, true);
  expect(Line(spec.views[1]).size > 0, "an empty line has no extreme");
  if (name == "max") return values(extreme<T, true>, false);
  if (name == "min") return values(extreme<T, false>, false);
  if (name == "argmax") return positions(arg_extreme<T, true>, false);
  expect(name == "argmin", "no such function of a line");
  return positions(arg_extreme<T, false>, false);
}

std::unique_ptr<Step> along_lines(const StepSpec& spec) {
  return spec.views.at(1).item_bytes == 8 ? along_lines_of<int64_t>(spec) : along_lines_of<float>(spec);
}

const StepKind rows_kind("rows", make_step<AlongRows>), columns_kind("columns", make_step<SumColumns>),
    lines_kind("lines", along_lines);

}  // namespace
}  // namespace rb
