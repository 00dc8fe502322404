// The module ragbag.kernels._native: tables, ISAs, and each subject's bindings.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/binding.h"
#include "base/isa.h"
#include "base/thread_pool.h"

namespace rb {
namespace {

std::vector<void (*)(nb::module_&)>& bindings() {
  static std::vector<void (*)(nb::module_&)> all;
  return all;
}

void init_table(Table* self, Array<const uint8_t, nb::ndim<2>> storage, int format_index, int64_t dim) {
  require(format_index >= 0 && format_index <= static_cast<int>(Format::kInt4), "unknown format");
  const Format format = static_cast<Format>(format_index);
  const int64_t stride = static_cast<int64_t>(storage.shape(1));
  require(dim > 0 && dim <= 2 * stride && stride == row_bytes(format, dim), "storage does not match dim");
  new (self) Table{storage, {storage.data(), static_cast<int64_t>(storage.shape(0)), dim, stride, format}};
}

void translate_refusal(const std::exception_ptr& error, void*) {
  try {
    std::rethrow_exception(error);
  } catch (const Refusal& refusal) {
    PyErr_SetString(nb::module_::import_("ragbag.core.errors").attr("InvalidRequest").ptr(), refusal.what());
  }
}

}  // namespace

Binding::Binding(void (*bind)(nb::module_&)) { bindings().push_back(bind); }

}  // namespace rb

NB_MODULE(_native, m) {
  using namespace rb;
  // A daemon thread or a traceback may hold a table at exit, which is no fault.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_refusal);
  nb::class_<Table>(m, "Table").def("__init__", init_table, nb::arg().noconvert(), nb::arg(), nb::arg());
  m.def("active_isa", [] { return isa_name(active_isa()); });
  m.def("set_active_isa", set_active_isa);
  m.def("supported_isas", [] {
    std::vector<std::string> names;
    for (Isa isa : supported_isas()) names.push_back(isa_name(isa));
    return names;
  });
  m.def("use_pool", use_pool);
  m.attr("LEFT_OUT_ISAS") = RB_LEFT_OUT_ISAS;
  for (auto bind : bindings()) bind(m);
}
