# The real launcher and entry points, compiled as plain C++ over the stand-in cuda_runtime.h in this folder.
set(launcher ${PROJECT_SOURCE_DIR}/kernels/cuda/launcher.cu)
set_source_files_properties(${launcher} PROPERTIES LANGUAGE CXX)
pybind11_add_module(_emulated_cuda NO_EXTRAS ${PROJECT_SOURCE_DIR}/bindings/cuda_module.cpp ${launcher}
                    cuda_runtime.cpp)
target_compile_definitions(_emulated_cuda PRIVATE DRRSIM_MODULE=_emulated_cuda)
# A fortified longjmp refuses to jump between the fibres' stacks.
target_compile_options(_emulated_cuda PRIVATE -Wno-unknown-pragmas -U_FORTIFY_SOURCE)
target_include_directories(_emulated_cuda PRIVATE .)
