// All that a new table of sizes is checked for, in one pass. NumPy would take a call for each.
#pragma once

#include <cstdint>

namespace torchragged {

struct SizeSurvey {
  int64_t shortest, longest;  // Of any side; both 1 if there is none.
  double pixels;
};

// `sizes` is [count, sides].
SizeSurvey survey_sizes(const int64_t* sizes, int64_t count, int64_t sides);

}  // namespace torchragged
