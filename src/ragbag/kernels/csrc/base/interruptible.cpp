// What a long call asks Python: whether a signal has come, and whether its thread still wants the result.
#include <pthread.h>

#include <utility>

#include "base/binding.h"

namespace rb {
namespace {

unsigned long main_thread;
thread_local PyObject* stop_check = nullptr;

// Returns the check that it replaces. Either may be None.
nb::object swap_stop_check(nb::object check) {
  PyObject* const old = std::exchange(stop_check, check.is_none() ? nullptr : check.release().ptr());
  return old ? nb::steal(old) : nb::none();
}

const Binding binding([](nb::module_& m) {
  main_thread =
      nb::cast<unsigned long>(nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  pthread_atfork(nullptr, nullptr, [] { main_thread = PyThread_get_thread_ident(); });
  m.attr("SECONDS_BETWEEN_CHECKS") = kMillisecondsBetweenAsks / 1000.0;
  m.def("set_milliseconds_between_checks", set_milliseconds_between_asks);
  m.def("swap_stop_check", swap_stop_check, nb::arg().none());
});

}  // namespace

void Interruptible::ask_python() {
  // Only the main thread handles signals. Python ends any other that asks for the GIL while it exits.
  if ((!stop_check && PyThread_get_thread_ident() != main_thread) || !Py_IsInitialized()) return;
  nb::gil_scoped_acquire held;
  if (PyErr_CheckSignals() < 0) throw nb::python_error();
  if (stop_check) nb::borrow(stop_check)();
}

}  // namespace rb
