# Never installed. tests/cuda_shim/run builds and uses it.
include(${PROJECT_SOURCE_DIR}/cuda/sources.cmake)
list(TRANSFORM tbe_cuda_sources PREPEND ${PROJECT_SOURCE_DIR}/cuda/)
set(sanitizers -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all)
set_source_files_properties(${tbe_cuda_sources} PROPERTIES LANGUAGE CXX
  COMPILE_OPTIONS "${sanitizers};-O1;-g1;-fno-strict-aliasing;-Wno-unknown-pragmas")
set_source_files_properties(fibers.cc PROPERTIES COMPILE_OPTIONS -fcf-protection=none)

nanobind_add_module(_jax_tbe_cuda_shim NB_STATIC NB_SUPPRESS_WARNINGS NOSTRIP NOMINSIZE
  fibers.cc module.cc ${tbe_cuda_sources})
target_include_directories(_jax_tbe_cuda_shim PRIVATE include)
target_link_libraries(_jax_tbe_cuda_shim PRIVATE tbe_common xla_headers)
target_link_options(_jax_tbe_cuda_shim PRIVATE ${sanitizers})
