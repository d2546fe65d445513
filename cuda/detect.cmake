# Decides whether to build the CUDA back end. Sets tbe_cuda_architectures if so, and
# tbe_cuda_absence to the reason if not.
set(JAX_TBE_CUDA AUTO CACHE STRING "Build the CUDA back end: AUTO, ON or OFF")
set_property(CACHE JAX_TBE_CUDA PROPERTY STRINGS AUTO ON OFF)

function(detect_cuda)
  string(TOUPPER "${JAX_TBE_CUDA}" choice)
  if(choice MATCHES "^(OFF|FALSE|0)$")
    set(tbe_cuda_absence "it was built with JAX_TBE_CUDA=OFF" PARENT_SCOPE)
    return()
  elseif(choice MATCHES "^(ON|TRUE|1)$")
    set(architectures 80-real 90)
  elseif(choice STREQUAL "AUTO")
    execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                    OUTPUT_VARIABLE cards RESULT_VARIABLE failed ERROR_QUIET)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" architectures "${cards}")
    if(failed OR NOT architectures)
      set(tbe_cuda_absence "no NVIDIA GPU was found when it was built" PARENT_SCOPE)
      return()
    endif()
    string(REPLACE "." "" architectures "${architectures}")
    list(REMOVE_DUPLICATES architectures)
  else()
    message(FATAL_ERROR "JAX_TBE_CUDA: expected AUTO, ON or OFF, got '${JAX_TBE_CUDA}'")
  endif()

  # Kernel parameters of more than 4 KB need CUDA 12.1.
  find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
               PATH_SUFFIXES bin)
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version OUTPUT_VARIABLE text ERROR_QUIET)
  if(text MATCHES "release ([0-9.]+)" AND CMAKE_MATCH_1 VERSION_GREATER_EQUAL 12.1)
    set(tbe_cuda_architectures "${architectures}" PARENT_SCOPE)
  elseif(choice STREQUAL "AUTO")
    set(tbe_cuda_absence "no nvcc 12.1 or later was found when it was built" PARENT_SCOPE)
  else()
    message(FATAL_ERROR "JAX_TBE_CUDA=ON needs nvcc 12.1 or later, on PATH or under CUDA_HOME")
  endif()
endfunction()

detect_cuda()
if(tbe_cuda_architectures AND NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES ${tbe_cuda_architectures})
endif()
