// Making a kernel callable from Python as `backend.run("name", arguments)`.
#pragma once

#include <cstddef>
#include <vector>

struct ExportedKernel {
  const char* name;
  size_t argument_bytes;
  void (*call)(const void* arguments);
};

std::vector<ExportedKernel>& exported_kernels();

template <class Arguments>
Arguments argument_of(void (*kernel)(const Arguments&));

template <auto KERNEL>
bool export_kernel(const char* name) {
  using Arguments = decltype(argument_of(KERNEL));
  const auto call = [](const void* arguments) {
    KERNEL(*static_cast<const Arguments*>(arguments));
  };
  exported_kernels().push_back({name, sizeof(Arguments), call});
  return true;
}

// Goes after `void kernel(const SomeArguments&)`, outside any function.
#define EXPORT_KERNEL(kernel) \
  static const bool kernel##_is_exported = export_kernel<kernel>(#kernel)
