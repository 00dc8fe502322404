// Dense layers, and products of two results.
#include "graph/nest.h"
#include "matmul/matrix.h"

namespace rb {
namespace {

constexpr double kProductsWorthACheck = 1 << 18;

bool is_row_of(const View& view, int64_t size) {
  const Line line(view);
  return view.item_bytes == 4 && line.size == size && line.stride == 1;
}

class Quantize : public Step {
 public:
  explicit Quantize(const StepSpec& spec) : nest_(spec.views, 1), matrix_(spec.matrix) {
    expect(matrix_ && matrix_->is_int8() && is_row_of(spec.views[0], coded_row_words(matrix_->depth())) &&
               is_row_of(spec.views[1], matrix_->depth()),
           "the rows to quantize do not fit the matrix");
  }

  void run(Tile& tile) const override {
    nest_.each_run(tile, [&](const Run<2>& run) {
      matrix_->quantize(run.at(1), run.strides[1], run.count, run.at(0), run.strides[0]);
    });
  }

 private:
  Nest<2> nest_;
  const Matrix* matrix_;
};

// Its views are the result, the rows, and one base or two.
class Linear : public Step {
 public:
  explicit Linear(const StepSpec& spec)
      : nest_({spec.views.at(0), spec.views.at(1), spec.views.at(2), spec.views.back()}, 1),
        matrix_(spec.matrix),
        relu_(spec.numbers.at(0)),
        has_two_bases_(spec.views.size() > 3) {
    expect(matrix_ && is_row_of(spec.views[0], matrix_->outputs()) &&
               is_row_of(spec.views[2], matrix_->outputs()) &&
               is_row_of(spec.views.back(), matrix_->outputs()) &&
               is_row_of(spec.views[1],
                         matrix_->is_int8() ? coded_row_words(matrix_->depth()) : matrix_->depth()),
           "a layer's views do not fit its matrix");
  }

  void run(Tile& tile) const override {
    nest_.each_run(tile, [&](const Run<4>& run) {
      matrix_->multiply({run.at(1), run.strides[1], run.count, run.at(2), run.strides[2], run.at(0),
                         run.strides[0], false, relu_, has_two_bases_ ? run.at(3) : nullptr, run.strides[3]},
                        tile.threads);
    });
  }

 private:
  Nest<4> nest_;
  const Matrix* matrix_;
  bool relu_, has_two_bases_;
};

class Matmul : public Step {
 public:
  explicit Matmul(const StepSpec& spec) : nest_(spec.views, 2) {
    const View &out = spec.views[0], &left = spec.views[1], &right = spec.views[2];
    const Line m(out, 1), n(out), k(left);
    expect(is_row_of(out, n.size) && is_row_of(right, n.size) && left.item_bytes == 4 &&
               Line(left, 1).size == m.size && Line(right, 1).size == k.size,
           "a product's views do not fit together");
    shape_ = {nullptr, m.stride, nullptr, Line(left, 1).stride, k.stride, nullptr, Line(right, 1).stride,
              m.size,  n.size,   k.size};
  }

  void run(Tile& tile) const override {
    MatrixProduct product = shape_;
    const bool checks = double(shape_.m) * shape_.n * shape_.k >= kProductsWorthACheck;
    nest_.each_run(tile, [&](const Run<3>& run) {
      for (int64_t i = 0; i < run.count; ++i) {
        for (int64_t row = 0; row < shape_.m; row += kRowsBetweenChecks) {
          product.m = lesser(shape_.m - row, kRowsBetweenChecks);
          product.out = run.at(0, i) + row * shape_.out_stride;
          product.left = run.at(1, i) + row * shape_.left_stride;
          product.right = run.at(2, i);
          kernels_.multiply(product);
          if (checks) check_stop();
        }
      }
    });
  }

 private:
  Nest<3> nest_;
  MatrixProduct shape_;
  const RowKernels& kernels_ = active_row_kernels();
};

const StepKind quantize_kind("quantize", make_step<Quantize>), linear_kind("linear", make_step<Linear>),
    matmul_kind("matmul", make_step<Matmul>);

}  // namespace
}  // namespace rb
