#include "base/binding.h"

#include <vector>

#include "base/isa.h"
#include "base/thread_pool.h"
#include "quantize/kernels.h"

namespace rb {

RB_DISPATCH_SIMD(QuantizeKernels, quantize_kernels)

namespace {

constexpr int64_t kValuesPerTask = 1 << 16;

int64_t quantize_rows(Array<const float, nb::ndim<2>> values, int format_index,
                      Array<uint8_t, nb::ndim<2>> out, int threads) {
  const Format format = static_cast<Format>(format_index);
  const int64_t rows = values.shape(0), dim = values.shape(1), stride = row_bytes(format, dim);
  require(dim > 0 && out.shape(0) == size_t(rows) && out.shape(1) == size_t(stride), "wrong output shape");
  const QuantizeKernels& kernels = quantize_kernels_for(active_isa());
  const int64_t step = larger<int64_t>(kValuesPerTask / dim, 1);
  std::vector<int64_t> refused((rows + step - 1) / step);
  nb::gil_scoped_release released;
  parallel_for(refused.size(), threads, [&](int64_t task) {
    const int64_t first = task * step;
    refused[task] = kernels.quantize(values.data() + first * dim, lesser(step, rows - first), dim, format,
                                     out.data() + first * stride);
  });
  for (size_t task = 0; task < refused.size(); ++task) {
    if (refused[task] >= 0) return task * step + refused[task];
  }
  return -1;
}

void dequantize_rows(const Table& table, int64_t first, Array<float, nb::ndim<2>> out) {
  const int64_t count = out.shape(0);
  require(first >= 0 && count <= table.view.rows - first && out.shape(1) == size_t(table.view.dim),
          "rows out of range");
  const QuantizeKernels& kernels = quantize_kernels_for(active_isa());
  nb::gil_scoped_release released;
  parallel_for(1, 1, [&](int64_t) { kernels.dequantize(table.view, first, count, out.data()); });
}

const Binding binding([](nb::module_& m) {
  m.def("quantize_rows", quantize_rows, nb::arg().noconvert(), nb::arg(), nb::arg().noconvert(), nb::arg());
  m.def("dequantize_rows", dequantize_rows, nb::arg(), nb::arg(), nb::arg().noconvert());
});

}  // namespace
}  // namespace rb
