# The tests' CPU shim builds these too.
set(tbe_hot_cuda_sources forward.cu gradients.cu move.cu row_sums.cu update.cu)
set(tbe_cuda_sources ${tbe_hot_cuda_sources} algorithms.cu host.cc mailbox.cc row_groups.cu scope.cu serving.cu steps.cu)
