// The Python module: build facts and the choice of kernels. Loading it registers the ops.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "common/geometry.h"
#include "ops/backends.h"
#include "ops/instruction_sets.h"
#include "ops/size_survey.h"

namespace {

// Every new geometry comes through here, and pybind11's dispatch would take longer than the work.
PyObject* survey_sizes(PyObject* /*module*/, PyObject* array) {
  Py_buffer view;
  if (PyObject_GetBuffer(array, &view, PyBUF_C_CONTIGUOUS) != 0) return nullptr;
  PyObject* result = nullptr;
  if (view.ndim == 2 && view.itemsize == sizeof(int64_t)) {
    const auto [shortest, longest, pixels] = torchragged::survey_sizes(
        static_cast<const int64_t*>(view.buf), view.shape[0], view.shape[1]);
    result = Py_BuildValue("LLd", static_cast<long long>(shortest), static_cast<long long>(longest),
                           pixels);
  } else {
    PyErr_SetString(PyExc_TypeError, "sizes must be int64, with a row for each image");
  }
  PyBuffer_Release(&view);
  return result;
}

PyMethodDef quick_functions[] = {{"survey_sizes", survey_sizes, METH_O, nullptr}, {}};

}  // namespace

PYBIND11_MODULE(_C, module) {
  namespace tr = torchragged;
  module.attr("COMPILER") = __VERSION__;
#ifdef TR_CUDA_BUILD
  module.attr("CUDA_BUILD") = TR_CUDA_BUILD;
#else
  module.attr("CUDA_BUILD") = "";
#endif
  module.attr("MAX_IMAGES") = tr::kMaxImages;
  module.attr("MAX_SIDE") = tr::kMaxSide;
  module.attr("MAX_PIXELS") = tr::kMaxPixels;
  module.def("instruction_sets", &tr::instruction_sets);
  module.def("set_backend", &tr::set_backend, pybind11::arg("cuda"), pybind11::arg("path"));
  module.def("set_option", &tr::set_option);
  module.def("add_to_option", &tr::add_to_option);
  module.def("get_option", [](const std::string& name) { return tr::get_option(name.c_str()); });
  module.def("count_note_readers", &tr::count_note_readers);
  module.def("take_notes", &tr::take_notes);
  module.def("empty_cache", &tr::empty_cache);
  module.def("table_uploads", &tr::table_uploads);
  if (PyModule_AddFunctions(module.ptr(), quick_functions) != 0) {
    throw pybind11::error_already_set();
  }
}
