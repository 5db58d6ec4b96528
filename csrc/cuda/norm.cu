#include "cuda/columns.cuh"
// The kernels come after the loops that they run on.
#include "common/norm_kernels.h"
