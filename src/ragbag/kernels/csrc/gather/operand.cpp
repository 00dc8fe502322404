#include "gather/operand.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace rb {
namespace {

// The parts of DLPack 1.3's C exchange interface that nanobind does not declare.
struct ManagedTensor {
  uint32_t major, minor;
  void* context;
  void (*deleter)(ManagedTensor*);
  uint64_t flags;
  nb::dlpack::dltensor tensor;
};

struct Exchange {
  uint32_t major, minor;
  void *older, *allocator, *owning_import;
  int (*to_object)(ManagedTensor*, void**);
  int (*view_of)(void*, nb::dlpack::dltensor*);
};

// Python objects, kept for the life of the process. The GIL guards them.
struct {
  nb::handle ndarray, empty, dtype_name;
} numpy;

struct {
  nb::handle tensor, parameter, is_neg, is_conj;
  const Exchange* exchange = nullptr;
} torch;

nb::handle keep(nb::object object) { return object.release(); }

bool is_numpy_array(nb::handle object) {
  if (!numpy.ndarray) {
    const nb::module_ module = nb::module_::import_("numpy");
    numpy = {keep(module.attr("ndarray")), keep(module.attr("empty")), PyUnicode_InternFromString("dtype")};
  }
  return object.type().is(numpy.ndarray);
}

// Never imports torch: a caller with a tensor has done so. Subclasses may mean anything, and are left to
// Python.
bool is_exchangeable_tensor(nb::handle object) {
  if (!torch.tensor) {
    if (!nb::hasattr(object, "__torch_function__")) return false;
    const nb::handle module = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
    if (!module || module.is_none()) return false;
    const nb::object type = module.attr("Tensor");
    const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
    const char* name = "dlpack_exchange_api";
    const auto* exchange = static_cast<const Exchange*>(
        PyCapsule_IsValid(capsule.ptr(), name) ? PyCapsule_GetPointer(capsule.ptr(), name) : nullptr);
    torch = {keep(type), keep(module.attr("nn").attr("Parameter")), keep(type.attr("is_neg")),
             keep(type.attr("is_conj")),
             exchange && exchange->major == 1 && exchange->view_of ? exchange : nullptr};
  }
  return torch.exchange && (object.type().is(torch.tensor) || object.type().is(torch.parameter));
}

bool is_supported_size(int64_t bytes) { return bytes > 0 && bytes <= 16 && (bytes & (bytes - 1)) == 0; }

}  // namespace

Operand::Operand(nb::handle object) : object_(object) {
  shape[0] = 1;
  strides[0] = 0;
  if (is_numpy_array(object)) {
    open_array();
  } else if (is_exchangeable_tensor(object)) {
    open_tensor();
  }
}

Operand::~Operand() {
  if (buffer_.obj) PyBuffer_Release(&buffer_);
}

void Operand::open_array() {
  if (PyObject_GetBuffer(object_.ptr(), &buffer_, PyBUF_RECORDS_RO) != 0) return PyErr_Clear();
  // numpy gives a bare type code only to aligned values in the machine's byte order.
  const bool is_complex = buffer_.format[0] == 'Z';
  const char* code = buffer_.format + is_complex;
  if (!code[0] || code[1] || !std::strchr("?bhilqBHILQefdg", code[0])) return;
  if (!is_supported_size(buffer_.itemsize) || buffer_.ndim > kMaxAxes) return;
  kind = is_complex                    ? Kind::Complex
         : std::strchr("bhilq", *code) ? Kind::Int
         : std::strchr("BHILQ", *code) ? Kind::UInt
         : *code == '?'                ? Kind::Bool
                                       : Kind::Float;
  data = static_cast<const uint8_t*>(buffer_.buf);
  ndim = buffer_.ndim;
  std::copy_n(buffer_.shape, ndim, shape);
  std::copy_n(buffer_.strides, ndim, strides);
  item_bytes = static_cast<int>(buffer_.itemsize);
}

void Operand::open_tensor() {
  nb::dlpack::dltensor view;
  if (torch.exchange->view_of(object_.ptr(), &view) != 0) return PyErr_Clear();
  const int bytes = view.dtype.bits / 8;
  if (view.device.device_type != nb::device::cpu::value || view.dtype.lanes != 1 || view.dtype.bits % 8 ||
      !is_supported_size(bytes) || view.ndim > kMaxAxes || !view.data || (view.ndim && !view.strides)) {
    return;
  }
  kind = static_cast<Kind>(view.dtype.code);
  data = static_cast<const uint8_t*>(view.data) + view.byte_offset;
  ndim = view.ndim;
  for (int axis = 0; axis < ndim; ++axis) {
    shape[axis] = view.shape[axis];
    strides[axis] = view.strides[axis] * bytes;
  }
  if (reinterpret_cast<uintptr_t>(data) % lesser(bytes, 8)) return;
  // A lazily negated or conjugated view has other values in memory.
  if (torch.is_neg(object_).is(Py_True) || (kind == Kind::Complex && torch.is_conj(object_).is(Py_True)))
    return;
  item_bytes = bytes;
}

nb::object Operand::allocate_like(int axes, const int64_t* sizes, uint8_t** memory) const {
  if (buffer_.obj) {
    const nb::object tuple = nb::steal(PyTuple_New(axes));
    if (!tuple) throw nb::python_error();
    for (int axis = 0; axis < axes; ++axis)
      PyTuple_SetItem(tuple.ptr(), axis, nb::int_(sizes[axis]).release().ptr());
    nb::object array = numpy.empty(tuple, object_.attr(numpy.dtype_name));
    Py_buffer out;
    if (PyObject_GetBuffer(array.ptr(), &out, PyBUF_WRITABLE) != 0) throw nb::python_error();
    *memory = static_cast<uint8_t*>(out.buf);
    const bool same_dtype = out.itemsize == item_bytes;
    PyBuffer_Release(&out);
    require(same_dtype, "the array's dtype changed while it was in use");
    return array;
  }
  // One block holds the description, the shape and strides, and the values.
  const int64_t header = sizeof(ManagedTensor) + 2 * axes * sizeof(int64_t) + kCacheLine;
  int64_t bytes = item_bytes, steps[kMaxAxes];
  for (int axis = axes; axis-- > 0;) {
    steps[axis] = bytes / item_bytes;
    if (__builtin_mul_overflow(bytes, sizes[axis], &bytes) || bytes > INT64_MAX / 2) throw std::bad_alloc();
  }
  auto* managed = static_cast<ManagedTensor*>(std::malloc(header + bytes));
  if (!managed) throw std::bad_alloc();
  int64_t* layout = reinterpret_cast<int64_t*>(managed + 1);
  std::copy_n(sizes, axes, layout);
  for (int axis = 0; axis < axes; ++axis) layout[axes + axis] = larger<int64_t>(steps[axis], 1);
  *memory =
      reinterpret_cast<uint8_t*>((reinterpret_cast<uintptr_t>(managed) + header) & -uintptr_t{kCacheLine});
  const nb::dlpack::dtype dtype{static_cast<uint8_t>(kind), static_cast<uint8_t>(8 * item_bytes), 1};
  *managed = {1,       3,
              nullptr, [](ManagedTensor* self) { std::free(self); },
              0,       {*memory, {nb::device::cpu::value, 0}, axes, dtype, layout, layout + axes, 0}};
  void* tensor;
  if (torch.exchange->to_object(managed, &tensor) != 0) throw nb::python_error();
  return nb::steal(static_cast<PyObject*>(tensor));
}

}  // namespace rb
