#include "ops/size_survey.h"

#include <algorithm>

namespace torchragged {

SizeSurvey survey_sizes(const int64_t* sizes, int64_t count, int64_t sides) {
  const int64_t first = count * sides > 0 ? *sizes : 1;
  SizeSurvey survey{.shortest = first, .longest = first, .pixels = 0};
  for (int64_t item = 0; item < count; ++item) {
    double pixels = 1;
    for (int64_t side = 0; side < sides; ++side, ++sizes) {
      survey.shortest = std::min(survey.shortest, *sizes);
      survey.longest = std::max(survey.longest, *sizes);
      pixels *= static_cast<double>(*sizes);
    }
    survey.pixels += pixels;
  }
  return survey;
}

}  // namespace torchragged
