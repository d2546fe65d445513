cmake_minimum_required(VERSION 3.26)  # Earlier ones do not know C++20 for nvcc.
project(jax_tbe LANGUAGES CXX)

option(JAX_TBE_WERROR "Treat compiler warnings as errors" OFF)
option(JAX_TBE_CUDA_SHIM "Also build the CUDA kernels for the CPU, for tests only" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)

function(package_directory variable package)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE directory OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${directory}" PARENT_SCOPE)
endfunction()
package_directory(nanobind_directory nanobind)
package_directory(jaxlib_directory jaxlib)
find_package(nanobind CONFIG REQUIRED PATHS "${nanobind_directory}/cmake" NO_DEFAULT_PATH)

# Include paths and flags for all of our own code.
add_library(tbe_options INTERFACE)
target_include_directories(tbe_options INTERFACE "${PROJECT_SOURCE_DIR}")
target_link_libraries(tbe_options INTERFACE Threads::Threads)
target_compile_options(tbe_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-fno-math-errno>"
                       "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${JAX_TBE_WERROR}>>:-Werror>")

# For the modules alone, so that the kernels need no rebuilding for another Python or jaxlib.
add_library(xla_headers INTERFACE)
target_include_directories(xla_headers SYSTEM INTERFACE "${jaxlib_directory}/include")

include(cuda/detect.cmake)
add_subdirectory(xla_ffi)
if(tbe_cuda_architectures)
  enable_language(CUDA)
  add_subdirectory(cuda)
else()
  message(STATUS "jax_tbe will have no CUDA back end: ${tbe_cuda_absence}")
endif()
if(JAX_TBE_CUDA_SHIM)
  add_subdirectory(tests/cuda_shim)
endif()
