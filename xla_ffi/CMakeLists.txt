add_library(tbe_common STATIC common/calls.cc common/fault_log.cc common/frame.cc)
target_link_libraries(tbe_common PUBLIC tbe_options)

nanobind_add_module(_jax_tbe_cpu NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE NOSTRIP
  cpu/backward.cc cpu/dispatch.cc cpu/forward.cc cpu/memory.cc cpu/module.cc cpu/pieces.cc cpu/pruned.cc
  cpu/row_groups.cc cpu/row_sums.cc cpu/row_terms.cc cpu/move.cc cpu/serving.cc cpu/sort.cc
  cpu/strips.cc cpu/table_ids.cc cpu/threads.cc)
target_link_libraries(_jax_tbe_cpu PRIVATE tbe_common xla_headers)
set_source_files_properties(cpu/module.cc PROPERTIES COMPILE_DEFINITIONS
  "TBE_CUDA_ABSENCE=\"${tbe_cuda_absence}\"")
install(TARGETS _jax_tbe_cpu LIBRARY DESTINATION .)

if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  include(store/sources.cmake)
  list(TRANSFORM tbe_store_engine PREPEND store/)
  add_library(tbe_store OBJECT ${tbe_store_engine} store/calls.cc store/file.cc store/registry.cc)
  target_link_libraries(tbe_store PRIVATE tbe_options)
  target_compile_options(tbe_store PRIVATE $<$<CONFIG:Release>:-O2> -ftree-vectorize)
  set_target_properties(tbe_store PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_sources(_jax_tbe_cpu PRIVATE store/bindings.cc)
  target_link_libraries(_jax_tbe_cpu PRIVATE tbe_store)
endif()

# One copy of the inner loops, for one instruction set. Further arguments are compiler flags.
function(add_kernels variant name lanes)
  add_library(tbe_${variant} OBJECT cpu/simd/kernels.cc)
  target_link_libraries(tbe_${variant} PRIVATE tbe_options)
  target_compile_definitions(tbe_${variant} PRIVATE
    TBE_KERNELS=kernels_${variant} TBE_ISA_NAME="${name}" TBE_LANES=${lanes})
  # The loops are vectorized by hand; -O3 would only make them larger and slower to build.
  target_compile_options(tbe_${variant} PRIVATE $<$<CONFIG:Release>:-O2> -ffp-contract=fast ${ARGN})
  target_link_libraries(_jax_tbe_cpu PRIVATE tbe_${variant})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_kernels(baseline neon 4)
else()
  add_kernels(baseline baseline 4)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_kernels(avx2 avx2 8 -mavx2 -mfma -mf16c)
  add_kernels(avx512 avx512 16 -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  target_compile_definitions(_jax_tbe_cpu PRIVATE TBE_X86_VARIANTS)
endif()
