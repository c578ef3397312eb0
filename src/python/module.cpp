
#include <cstring>
#include <map>

#include "emulator/emulator.h"
#include "python/bindings.h"
#include "support/error.h"
#include "support/files.h"
#include "support/system.h"
#include "target/names.h"
#include "toolchain/compile.h"

namespace rocke::python {
namespace {

auto& parts() {
  static std::multimap<int, void (*)(nb::module_&)> registered;
  return registered;
}

// Messages may quote bytes of a damaged file, so they are decoded leniently.
void raise(nb::handle type, const Error& error, const auto&... details) {
  const auto size = static_cast<Py_ssize_t>(std::strlen(error.what()));
  const nb::object message =
      nb::steal(PyUnicode_DecodeUTF8(error.what(), size, "backslashreplace"));
  PyErr_SetObject(type.ptr(), type(message, details...).ptr());
}

void translate(const std::exception_ptr& thrown, void*) {
  const auto ours = [](const char* name) -> nb::object {
    return load_module("rocke.errors").attr(name);
  };
  try {
    std::rethrow_exception(thrown);
  } catch (const ValueError& error) {
    raise(PyExc_ValueError, error);
  } catch (const TypeError& error) {
    raise(PyExc_TypeError, error);
  } catch (const DeviceError& error) {
    raise(ours("DeviceError"), error);
  } catch (const CompileError& error) {
    raise(ours("CompileError"), error);
  } catch (const KernelFault& fault) {
    raise(load_module("rocke.emulator").attr("KernelFault"), fault, name(fault.kind()));
  } catch (const Error& error) {
    raise(ours("Error"), error);
  }
}

void bind_all(nb::module_& m) {
  nb::register_exception_translator(translate);
  m.def("version", version);
  m.def("llvm_version", llvm_version);
  m.def("known_arches", known_arches);
  m.def("canonical_arch", canonical_arch, nb::arg("spelling"));
  m.def("try_replace_file", [](const nb::bytes& path, std::span<const uint8_t> contents) {
    const ReleasedGil release;
    const AllowFork allow;  // a pipe may be waiting for another Python thread
    return try_replace_file(path.c_str(), contents);
  });
  for (const auto& [order, bind] : parts()) bind(m);
}

}  // namespace

nb::module_ load_module(const char* name) {
  if (PyObject* loaded = PyImport_GetModule(nb::str(name).ptr()))
    return nb::steal<nb::module_>(loaded);
  PyErr_Clear();
  return nb::borrow<nb::module_>(nb::module_::import_("rocke._lazy").attr("load")(name));
}

Part::Part(int order, void (*bind)(nb::module_&)) noexcept { parts().emplace(order, bind); }

}  // namespace rocke::python

NB_MODULE(_native, m) { rocke::python::bind_all(m); }
