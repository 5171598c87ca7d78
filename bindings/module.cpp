#include "bindings.hpp"
#include "spotweld/error.hpp"
#include "spotweld/version.hpp"

NB_MODULE(_core, m) {
  // Plans live in models, which often outlast the interpreter's last collection.
  nanobind::set_leak_warnings(false);
  const nanobind::exception<spotweld::Error> error(m, "Error", PyExc_RuntimeError);
  m.attr("version") = nanobind::str(spotweld::kVersion.data(), spotweld::kVersion.size());
  spotweld::bind_executable(m);
  spotweld::bind_reports(m);
  spotweld::bind_guard(m);
  spotweld::api::bind_interface(m);
}
