#include "cuda/taps.cuh"
// The kernels come after the loops that they run on.
#include "common/pool_kernels.h"
