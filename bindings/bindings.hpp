// The module spotweld._core. The build writes its stub.
#pragma once

#include <nanobind/nanobind.h>

namespace spotweld {

void bind_executable(nanobind::module_& m);
void bind_reports(nanobind::module_& m);
void bind_guard(nanobind::module_& m);

namespace api {
void bind_interface(nanobind::module_& m);
}

}  // namespace spotweld
