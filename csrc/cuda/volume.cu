#include "common/volume.h"
#include "cuda/taps.cuh"

template <class Map>
constexpr bool torchragged::kCostlyMap<torchragged::Stacked<Map>> = true;

// The kernels come after the loops that they run on.
#include "common/volume_kernels.h"
