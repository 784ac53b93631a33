# The compiler for Windows. The SIMD code needs vector extensions that MSVC lacks, and PyPI's
# `ziglang` package is Clang with Windows' headers and libc++, so nobody has to install anything.
if(NOT ZIG)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -X utf8 -c "import ziglang; print(ziglang.__path__[0])"
    OUTPUT_VARIABLE ZIG OUTPUT_STRIP_TRAILING_WHITESPACE ENCODING UTF8 COMMAND_ERROR_IS_FATAL ANY)
  file(TO_CMAKE_PATH "${ZIG}/zig.exe" ZIG)
endif()
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ZIG)

# Without a target, Zig compiles for the processor that it runs on.
set(CMAKE_CXX_COMPILER "${ZIG}" c++ -target x86_64-windows-gnu)
set(CMAKE_RC_COMPILER "${ZIG}")  # CMake insists on one, and nothing uses it.
set(CMAKE_AR "${ZIG}" CACHE FILEPATH "" FORCE)
set(CMAKE_CXX_CREATE_STATIC_LIBRARY "<CMAKE_AR> ar rcs <TARGET> <OBJECTS>")
