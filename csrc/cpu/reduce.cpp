#include "cpu/columns.h"
// The kernels come after the loops that they run on.
#include "common/reduce_kernels.h"
