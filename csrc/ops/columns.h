// The operands of a reduction or a norm.
#pragma once

#include "common/columns.h"
#include "ops/call.h"

namespace torchragged {

inline Columns read_columns(Call& call, const Geometry& geometry) {
  Columns columns{};
  columns.geometry = geometry;
  columns.channels = call.channels();
  columns.dtype = call.dtype();
  columns.x = call.read_main_operand();
  return columns;
}

inline ScalarType wide_type(const Columns& columns) {
  return columns.dtype == Dtype::kFloat64 ? ScalarType::Double : ScalarType::Float;
}

inline Ints per_pixel(const Columns& columns) {
  return {columns.geometry.pixels, columns.channels};
}
inline Ints per_image(const Columns& columns) { return {columns.geometry.count, columns.channels}; }

}  // namespace torchragged
