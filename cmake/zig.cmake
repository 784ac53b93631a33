# The compiler for Windows. The SIMD code needs vector extensions that MSVC lacks, and PyPI's
# `ziglang` package is Clang with Windows' headers and libc++, so nobody has to install anything.
find_program(ZIG zig PATH_SUFFIXES ziglang REQUIRED)
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ZIG)

# Without a target, Zig compiles for the processor that it runs on.
set(CMAKE_CXX_COMPILER "${ZIG}" c++ -target x86_64-windows-gnu)
set(CMAKE_AR "${ZIG}" CACHE FILEPATH "")
set(CMAKE_CXX_ARCHIVE_CREATE "<CMAKE_AR> ar qcs <TARGET> <OBJECTS>")
set(CMAKE_CXX_ARCHIVE_FINISH "")
