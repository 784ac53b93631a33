cmake_minimum_required(VERSION 3.20)
project(splatkit LANGUAGES CXX)

if(MSVC)
  message(FATAL_ERROR "splatkit's SIMD code needs GCC or Clang. pip install brings a Clang.")
endif()

set(CMAKE_CXX_STANDARD 17)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# Passes named blend* must round alike, so only the multiply-adds that they spell out are fused.
file(GLOB_RECURSE OTHER_SOURCES CONFIGURE_DEPENDS cpu/*.cpp)
file(GLOB_RECURSE EXACT_SOURCES CONFIGURE_DEPENDS cpu/blend*.cpp cpu/tile_lists.cpp)
list(REMOVE_ITEM OTHER_SOURCES ${EXACT_SOURCES})
set_source_files_properties(${EXACT_SOURCES} PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
set_source_files_properties(${OTHER_SOURCES} PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)

function(add_kernels instruction_set)
  set(target _cpu_${instruction_set})
  nanobind_add_module(${target} NOMINSIZE STABLE_ABI NB_DOMAIN splatkit_${instruction_set}
                      ${EXACT_SOURCES} ${OTHER_SOURCES})
  target_include_directories(${target} PRIVATE cpu cuda)
  target_compile_definitions(${target} PRIVATE MODULE_NAME=${target})
  target_compile_options(${target} PRIVATE -fno-math-errno -Wall ${ARGN})
  # GCC 12 warns of this inside its own AVX-512 headers, thousands of times.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  target_link_libraries(${target} PRIVATE Threads::Threads)
  install(TARGETS ${target} LIBRARY DESTINATION splatkit/kernels)
endfunction()

add_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64" AND NOT CMAKE_OSX_ARCHITECTURES MATCHES "arm64")
  add_kernels(avx2 -mavx2 -mfma -mbmi -mbmi2)
  add_kernels(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mbmi -mbmi2)
endif()
