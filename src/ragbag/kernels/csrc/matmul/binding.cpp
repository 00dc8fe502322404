#include "base/binding.h"

#include "matmul/matrix.h"

namespace rb {
namespace {

using Storage = Array<uint8_t, nb::ndim<1>>;

template <class Weights>
void require_room(const Storage& storage, const Weights& weights, bool int8) {
  require(weights.size() > 0 &&
              int64_t(storage.size()) == Matrix::storage_bytes(weights.shape(0), weights.shape(1), int8),
          "the storage does not fit the weights");
}

Matrix pack_fp32(Storage storage, Array<const float, nb::ndim<2>> weights) {
  require_room(storage, weights, false);
  nb::gil_scoped_release released;
  return Matrix::pack(storage.data(), weights.data(), weights.shape(0), weights.shape(1));
}

Matrix pack_int8(Storage storage, Array<const int8_t, nb::ndim<2>> codes,
                 Array<const float, nb::ndim<1>> scales, bool reduce_range) {
  require_room(storage, codes, true);
  require(scales.size() == codes.shape(0), "expected a scale for each output");
  nb::gil_scoped_release released;
  return Matrix::pack(storage.data(), codes.data(), scales.data(), codes.shape(0), codes.shape(1),
                      reduce_range);
}

const Binding binding([](nb::module_& m) {
  nb::class_<Matrix>(m, "Matrix");
  m.def("matrix_bytes", Matrix::storage_bytes);
  m.def("pack_fp32", pack_fp32, nb::arg().noconvert(), nb::arg(), nb::keep_alive<0, 1>());
  m.def("pack_int8", pack_int8, nb::arg().noconvert(), nb::arg(), nb::arg(), nb::arg(),
        nb::keep_alive<0, 1>());
});

}  // namespace
}  // namespace rb
