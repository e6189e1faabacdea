// One GEMM on random operands of its own, for Python to time cuBLASLt's algorithms on.
#pragma once

#include <nanobind/nanobind.h>

namespace te {

// Adds GemmTrial and gemm_platform to the module.
void DefineGemmTrial(nanobind::module_& module);

}  // namespace te
