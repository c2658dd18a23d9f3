cmake_minimum_required(VERSION 3.18)
project(magus LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# No torch here: one build serves every torch version.
function(add_module package name)
  pybind11_add_module(${name} NO_EXTRAS ${ARGN})
  set_target_properties(${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${MAGUS_OUTPUT}/${package})
  target_compile_features(${name} PRIVATE cxx_std_20)
  target_compile_options(${name} PRIVATE -Wall -Wextra -Wpedantic)
endfunction()

add_module(magus_runtime _core csrc/beam_scheduler.cpp csrc/prefix_tree.cpp csrc/bindings.cpp)
add_module(magus_kernels _planner csrc/attention_plan.cpp csrc/attention_plan_bindings.cpp)

# A module for each instruction set, so that none runs another's copy of an inline function.
set(flags_avx2 -mavx2 -mfma)
set(flags_avx512 ${flags_avx2} -mavx512bw -mavx512dq -mavx512vl)
set(flags_avx512_vnni ${flags_avx512} -mavx512vnni)
foreach(isa IN LISTS MAGUS_INSTRUCTION_SETS)
  find_package(OpenMP REQUIRED)
  add_module(magus_kernels _${isa} csrc/cpu/bindings.cpp)
  target_compile_definitions(_${isa} PRIVATE MAGUS_MODULE=_${isa})
  target_compile_options(_${isa} PRIVATE ${flags_${isa}} -ffp-contract=fast)
  # GCC 12 finds these in its own immintrin.h.
  target_compile_options(_${isa} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-uninitialized>)
  target_link_libraries(_${isa} PRIVATE OpenMP::OpenMP_CXX)
endforeach()
