// Runs kernels without the GIL, but still lets Python handle its signals.
#pragma once

#include "core/interrupt.h"
#include "python/object.h"

namespace ridgeline::python {

class WithoutGil final : InterruptScope {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() { PyEval_RestoreThread(state_); }

  // Once, as the module is imported.
  static void find_main_thread() {
    const Object threading = own(PyImport_ImportModule("threading"));
    const Object thread = own(PyObject_CallMethod(threading.get(), "main_thread", nullptr));
    main_thread_ = PyLong_AsUnsignedLong(attribute(thread.get(), "ident").get());
  }

 private:
  // Only the main thread handles signals, and a daemon thread that asks for the GIL at exit is killed.
  void check() override {
    if (PyThread_get_thread_ident() != main_thread_) return;
    PyEval_RestoreThread(state_);
    const bool raised = PyErr_CheckSignals() != 0;
    state_ = PyEval_SaveThread();
    if (raised) throw PythonError();
  }

  static inline unsigned long main_thread_ = 0;
  PyThreadState* state_;
};

}  // namespace ridgeline::python
