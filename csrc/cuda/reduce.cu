#include "cuda/columns.cuh"
// The kernels come after the loops that they run on.
#include "common/reduce_kernels.h"
