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
  nb::handle ndarray, empty, byte, dtype_name;
} numpy;

struct {
  nb::handle tensor, parameter, is_neg, is_conj, storage_offset;
  const Exchange* exchange = nullptr;
} torch;

nb::handle keep(nb::object object) { return object.release(); }

void load_numpy() {
  if (numpy.ndarray) return;
  const nb::module_ module = nb::module_::import_("numpy");
  numpy = {keep(module.attr("ndarray")), keep(module.attr("empty")), keep(module.attr("dtype")("uint8")),
           PyUnicode_InternFromString("dtype")};
}

uint8_t* start_of(nb::handle block) {
  Py_buffer buffer;
  if (PyObject_GetBuffer(block.ptr(), &buffer, PyBUF_WRITABLE) != 0) throw nb::python_error();
  void* start = buffer.buf;
  PyBuffer_Release(&buffer);
  return static_cast<uint8_t*>(start);
}

// torch calls this on any thread, without the GIL, and perhaps after Python has shut down.
void release(ManagedTensor* managed) {
  if (nb::is_alive() && Py_IsInitialized()) {
    nb::gil_scoped_acquire held;
    Py_DECREF(static_cast<PyObject*>(managed->context));
  }
  std::free(managed);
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
    torch = {keep(type),
             keep(module.attr("nn").attr("Parameter")),
             keep(type.attr("is_neg")),
             keep(type.attr("is_conj")),
             keep(type.attr("storage_offset")),
             exchange && exchange->major == 1 && exchange->view_of ? exchange : nullptr};
  }
  return torch.exchange && (object.type().is(torch.tensor) || object.type().is(torch.parameter));
}

bool is_supported_size(int64_t bytes) { return bytes > 0 && bytes <= 16 && (bytes & (bytes - 1)) == 0; }

}  // namespace

Operand::Operand(nb::handle array) : ArrayType{array} {
  shape[0] = 1;
  strides[0] = 0;
  load_numpy();
  if (object.type().is(numpy.ndarray)) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(object.ptr(), &buffer, PyBUF_RECORDS_RO) == 0) {
      open_array(buffer);
      PyBuffer_Release(&buffer);
    } else {
      PyErr_Clear();
    }
  } else if (is_exchangeable_tensor(object)) {
    is_tensor = true;
    open_tensor();
  }
}

void Operand::open_array(const Py_buffer& buffer) {
  // numpy gives a bare type code only to aligned values in the machine's byte order.
  const bool is_complex = buffer.format[0] == 'Z';
  const char* code = buffer.format + is_complex;
  if (!code[0] || code[1] || !std::strchr("?bhilqBHILQefdg", code[0])) return;
  if (!is_supported_size(buffer.itemsize) || buffer.ndim > kMaxAxes) return;
  kind = is_complex                    ? Kind::Complex
         : std::strchr("bhilq", *code) ? Kind::Int
         : std::strchr("BHILQ", *code) ? Kind::UInt
         : *code == '?'                ? Kind::Bool
                                       : Kind::Float;
  data = static_cast<const uint8_t*>(buffer.buf);
  ndim = buffer.ndim;
  std::copy_n(buffer.shape, ndim, shape);
  std::copy_n(buffer.strides, ndim, strides);
  item_bytes = static_cast<int>(buffer.itemsize);
}

void Operand::open_tensor() {
  nb::dlpack::dltensor view;
  if (torch.exchange->view_of(object.ptr(), &view) != 0) return PyErr_Clear();
  const int bytes = view.dtype.bits / 8;
  if (view.device.device_type != nb::device::cpu::value || view.dtype.lanes != 1 || view.dtype.bits % 8 ||
      !is_supported_size(bytes) || view.ndim > kMaxAxes || (view.ndim && !view.strides)) {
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
  // A freed or functionalized tensor has no memory. Its address is then just its offset, which is small.
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  if (address < uintptr_t{1} << 40 && !std::count(shape, shape + ndim, 0) &&
      address == nb::cast<uintptr_t>(torch.storage_offset(object)) * bytes) {
    return;
  }
  // A lazily negated or conjugated view has other values in memory.
  if (torch.is_neg(object).is(Py_True) || (kind == Kind::Complex && torch.is_conj(object).is(Py_True)))
    return;
  item_bytes = bytes;
}

nb::object allocate(double bytes, uint8_t** memory) {
  // A double, because the sizes of expanded arrays can multiply past any integer.
  if (bytes > 0x1p52) throw std::bad_alloc();
  load_numpy();
  nb::object block = numpy.empty(static_cast<int64_t>(bytes) + kCacheLine, numpy.byte);
  uint8_t* start = start_of(block);
  *memory = start + -reinterpret_cast<uintptr_t>(start) % kCacheLine;
  return block;
}

nb::object ArrayType::wrap(const nb::object& block, uint8_t* memory, int axes, const int64_t* sizes) const {
  if (!is_tensor) {
    const nb::object tuple = nb::steal(PyTuple_New(axes));
    if (!tuple) throw nb::python_error();
    for (int axis = 0; axis < axes; ++axis) {
      PyTuple_SetItem(tuple.ptr(), axis, nb::int_(sizes[axis]).release().ptr());
    }
    return numpy.ndarray(tuple, object.attr(numpy.dtype_name), block, memory - start_of(block));
  }
  auto* managed =
      static_cast<ManagedTensor*>(std::malloc(sizeof(ManagedTensor) + 2 * axes * sizeof(int64_t)));
  if (!managed) throw std::bad_alloc();
  int64_t *shape = reinterpret_cast<int64_t*>(managed + 1), *strides = shape + axes;
  uint64_t step = 1;
  for (int axis = axes; axis-- > 0; step *= larger<int64_t>(sizes[axis], 1)) {
    shape[axis] = sizes[axis];
    strides[axis] = static_cast<int64_t>(step);
  }
  const nb::dlpack::dtype dtype{static_cast<uint8_t>(kind), static_cast<uint8_t>(8 * item_bytes), 1};
  const nb::dlpack::dltensor description{memory, {nb::device::cpu::value, 0}, axes, dtype, shape, strides, 0};
  *managed = {1, 3, block.inc_ref().ptr(), release, 0, description};
  void* tensor;
  if (torch.exchange->to_object(managed, &tensor) != 0) throw nb::python_error();
  return nb::steal(static_cast<PyObject*>(tensor));
}

}  // namespace rb
