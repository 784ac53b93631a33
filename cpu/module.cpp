// The Python binding. It is built once per instruction set, each as a module of its own, so that
// the linker can never hand one build a function that was compiled for another.
#include <nanobind/nanobind.h>

#include <stdexcept>

#include "blend_surfels.h"
#include "export.h"
#include "kernels.h"
#include "tile_lists.h"

namespace nb = nanobind;

namespace {

// Python passes a struct by address, with its size as a guard against a stale build.
void check_size(size_t given, size_t expected) {
  if (given != expected) {
    throw std::runtime_error("splatkit's CPU kernels are older than its sources; reinstall it");
  }
}

template <class Arguments>
const Arguments& struct_at(uintptr_t address, size_t size) {
  check_size(size, sizeof(Arguments));
  return *reinterpret_cast<const Arguments*>(address);
}

template <class Arguments>
void bind(nb::module_& module, const char* name, void (*kernel)(const Arguments&)) {
  const auto call = [kernel](uintptr_t address, size_t size, int threads) {
    use_threads(threads);
    kernel(struct_at<Arguments>(address, size));
  };
  module.def(name, call, nb::call_guard<nb::gil_scoped_release>());
}

template <class Arguments>
void bind(nb::class_<TileLists>& type, const char* name,
          void (*kernel)(TileLists&, const Arguments&)) {
  const auto call = [kernel](TileLists& lists, uintptr_t address, size_t size, int threads) {
    use_threads(threads);
    kernel(lists, struct_at<Arguments>(address, size));
  };
  type.def(name, call, nb::call_guard<nb::gil_scoped_release>());
}

void bind(nb::module_& module, ExportedKernel kernel) {
  const auto call = [kernel](uintptr_t address, size_t size, int threads) {
    check_size(size, kernel.argument_bytes);
    use_threads(threads);
    kernel.call(reinterpret_cast<const void*>(address));
  };
  module.def(kernel.name, call, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace

std::vector<ExportedKernel>& exported_kernels() {
  static std::vector<ExportedKernel> kernels;
  return kernels;
}

#define DEFINE_MODULE(name, variable) NB_MODULE(name, variable)

DEFINE_MODULE(MODULE_NAME, module) {
  nb::set_leak_warnings(false);
  bind(module, "project", project);
  bind(module, "project_backward", project_backward);
  bind(module, "photometric_loss", photometric_loss);
  bind(module, "adam", adam);
  bind(module, "update", update);
  bind(module, "perturb", perturb);
  bind(module, "find_spans", find_spans);
  for (const ExportedKernel& kernel : exported_kernels()) bind(module, kernel);
  module.attr("tile_height") = TILE_HEIGHT;
  bind(module, "project_tangent", project_tangent);
  bind(module, "project_curvature", project_curvature);
  nb::class_<TileLists> lists(module, "TileLists");
  lists.def(nb::init<>()).def_prop_ro("pair_count", &TileLists::pair_count);
  lists.def_prop_ro("nbytes", &TileLists::bytes);
  bind(lists, "blend", blend);
  bind(lists, "blend_backward", blend_backward);
  bind(lists, "play", play);
  bind(lists, "blend_tangent", blend_tangent);
  bind(lists, "blend_curvature", blend_curvature);
  bind(lists, "blend_surfels", blend_surfels);
  bind(lists, "blend_surfels_backward", blend_surfels_backward);
}
