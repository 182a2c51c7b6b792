// Hands a call of a CUDA function to calls.py. A Python exception travels back through the extension.
#include <pybind11/pybind11.h>

#include <cstdint>

extern "C" int64_t harness_forward(const char* name, const int64_t* arguments) {
  if (!Py_IsInitialized()) return 0;  // Static objects are being destroyed.
  pybind11::gil_scoped_acquire lock;
  static PyObject* answer =
      pybind11::object(pybind11::module_::import("harness.device.ptx.cuda.calls").attr("answer"))
          .release()
          .ptr();
  return pybind11::handle(answer)(name, reinterpret_cast<uintptr_t>(arguments)).cast<int64_t>();
}
