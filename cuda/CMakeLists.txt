include(sources.cmake)

nanobind_add_module(_jax_tbe_cuda NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE module.cc ${tbe_cuda_sources})
target_link_libraries(_jax_tbe_cuda PRIVATE tbe_common xla_headers)
target_include_directories(_jax_tbe_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
# With the runtime linked in, the module needs only the driver, and loads even without one.
set_target_properties(_jax_tbe_cuda PROPERTIES
  CUDA_RUNTIME_LIBRARY Static CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON CUDA_VISIBILITY_PRESET hidden)
list(JOIN CMAKE_CUDA_ARCHITECTURES ", " architectures)
set_source_files_properties(module.cc PROPERTIES COMPILE_DEFINITIONS
  "TBE_CUDA_BUILD=\"nvcc ${CMAKE_CUDA_COMPILER_VERSION}, architectures ${architectures}\"")
target_compile_options(_jax_tbe_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:-lineinfo;-Xcompiler=-Wall,-Wextra,-Wno-unknown-pragmas>")
set_source_files_properties(${tbe_hot_cuda_sources} PROPERTIES COMPILE_OPTIONS
  "-Xptxas=--warn-on-spills,--warn-on-local-memory-usage")
if(JAX_TBE_WERROR)
  target_compile_options(_jax_tbe_cuda PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings;-Xcompiler=-Werror;-Xptxas=--warning-as-error>")
endif()
install(TARGETS _jax_tbe_cuda LIBRARY DESTINATION .)
