#include "base/binding.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

#include "base/isa.h"
#include "base/thread_pool.h"
#include "quantize/kernels.h"

namespace rb {

RB_DISPATCH_SIMD(QuantizeKernels, quantize_kernels)
RB_DISPATCH_SIMD(Int4Kernels, int4_kernels)

namespace {

constexpr int64_t kValuesPerTask = 1 << 16;
constexpr int64_t kSearchedValuesPerTask = 1 << 12;

struct alignas(kCacheLine) Line {
  float lanes[kRowsSearchedAtOnce];
};

int64_t quantize_piece(Isa isa, Format format, const float* values, int64_t rows, int64_t dim, uint8_t* out,
                       float* scratch) {
  switch (format) {
    case Format::kFp32:
      return quantize_kernels_for(isa).to_fp32(values, rows, dim, out);
    case Format::kFp16:
      return quantize_kernels_for(isa).to_fp16(values, rows, dim, out);
    case Format::kInt8:
      return quantize_kernels_for(isa).to_int8(values, rows, dim, out);
    default:
      return int4_kernels_for(isa).to_int4(values, rows, dim, out, scratch);
  }
}

// Returns the first refused row, or -1.
int64_t quantize_rows(Array<const float, nb::ndim<2>> values, int format_index,
                      Array<uint8_t, nb::ndim<2>> out, int threads) {
  const Format format = static_cast<Format>(format_index);
  const int64_t rows = values.shape(0), dim = values.shape(1), stride = row_bytes(format, dim);
  require(dim > 0 && out.shape(0) == size_t(rows) && out.shape(1) == size_t(stride), "wrong output shape");
  const Isa isa = active_isa();
  const bool searched = format == Format::kInt4;
  const int64_t group = kRowsSearchedAtOnce;
  const int64_t step = ((searched ? kSearchedValuesPerTask : kValuesPerTask) / dim / group + 1) * group;
  const int64_t workers = lesser<int64_t>(larger(threads, 1), (rows + step - 1) / step);
  // Left unset, so that the part which a narrow vector never touches costs no memory.
  const std::unique_ptr<Line[]> scratch(new Line[searched ? workers * dim : 0]);
  std::vector<int64_t> refused(workers, rows);
  std::atomic<int64_t> next_row{0};
  Interruptible released;
  parallel_for(workers, threads, [&](int64_t worker) {
    float* own = searched ? scratch[worker * dim].lanes : nullptr;
    for (int64_t first; (first = next_row.fetch_add(step)) < rows;) {
      check_stop();
      const int64_t row = quantize_piece(isa, format, values.data() + first * dim, lesser(step, rows - first),
                                         dim, out.data() + first * stride, own);
      if (row < 0) continue;
      // Every earlier piece has been taken, and will be finished.
      refused[worker] = first + row;
      next_row = rows;
    }
  });
  const int64_t first_refused = workers ? *std::min_element(refused.begin(), refused.end()) : rows;
  return first_refused < rows ? first_refused : -1;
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
