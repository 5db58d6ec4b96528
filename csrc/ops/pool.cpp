#include "common/pool.h"

#include "ops/mapping.h"
#include "ops/window.h"

namespace torchragged {
namespace {

// The op is not told whether ceil_mode was set.
bool fits(const WindowAxis& axis, int32_t in, int32_t out) {
  return out == output_size(axis, in) || out == output_size(axis, in, /*ceil_mode=*/true);
}

// Pooling is adaptive if there is neither one window for all images nor one for each.
Pooling read_pooling(MappingCall& pool, const Ints& window, const OptionalTensor& windows,
                     bool may_dilate) {
  Call& call = pool.call;
  constexpr WindowAxis kPlain{.kernel = 1, .stride = 1, .dilation = 1, .before = 0, .after = 0};
  Pooling pooling{.adaptive = window.empty() && !windows,
                  .window = {kPlain, kPlain},
                  .windows = nullptr,
                  .count_include_pad = false,
                  .divisor = 0};
  if (pooling.adaptive) return pooling;
  const int32_t count = pool.original_input.count;
  std::vector<Window> table;
  if (windows) {
    call.check(window.empty(), "got both one window and a window per image");
    const Ints rows = pool.per_image("windows", *windows, 10);
    const int64_t* row = rows.data();
    Ints fields;
    for (int32_t index = 0; index < count; ++index, row += 10) {
      fields.assign(row, row + 10);
      try {
        table.push_back(call.window(fields));
      } catch (const std::runtime_error& error) {
        fail(error.what(), " (the window of image ", index, ")");
      }
    }
    pooling.windows = call.upload(table.data(), count);
  } else {
    pooling.window = call.window(window);
  }
  for (int32_t index = 0; index < count; ++index) {
    const Window& own = windows ? table[index] : pooling.window;
    const Image &in = pool.original_input.host[index], &out = pool.original_output.host[index];
    call.check(may_dilate || (own.y.dilation == 1 && own.x.dilation == 1),
               "average pooling has no dilation");
    call.check(fits(own.y, in.height, out.height) && fits(own.x, in.width, out.width),
               "this window does not turn image ", index, " of ", in.height, "x", in.width,
               " into ", out.height, "x", out.width);
  }
  return pooling;
}

Tensor avg_pool2d(const Tensor& x, const Tensor& sizes, const Tensor& out_sizes, int64_t out_pixels,
                  bool transposed, const OptionalTensor& windows, const Ints& window,
                  bool count_include_pad, std::optional<int64_t> divisor) {
  MappingCall pool("avg_pool2d", x, sizes, out_sizes, out_pixels, transposed);
  pool.call.check(divisor != 0, "divisor must not be zero");
  Pooling pooling = read_pooling(pool, window, windows, /*may_dilate=*/false);
  pooling.count_include_pad = count_include_pad;
  pooling.divisor = divisor.value_or(0);
  Tensor output = pool.allocate_output();
  pool.call.run(AvgPool{.mapping = pool.mapping,
                        .dtype = pool.call.dtype(),
                        .pooling = pooling,
                        .transposed = transposed});
  return output;
}

std::tuple<Tensor, Tensor> max_pool2d(const Tensor& x, const Tensor& sizes, const Tensor& out_sizes,
                                      int64_t out_pixels, const OptionalTensor& windows,
                                      const Ints& window, bool keep_indices) {
  MappingCall pool("max_pool2d", x, sizes, out_sizes, out_pixels, /*transposed=*/false);
  const Pooling pooling = read_pooling(pool, window, windows, /*may_dilate=*/true);
  Tensor output = pool.allocate_output();
  Tensor indices = pool.call.allocate({keep_indices ? out_pixels : 0, x.size(1)}, ScalarType::Int);
  pool.call.run(
      MaxPool{.mapping = pool.mapping,
              .dtype = pool.call.dtype(),
              .pooling = pooling,
              .indices = keep_indices ? static_cast<int32_t*>(indices.data_ptr()) : nullptr});
  return {output, indices};
}

// Kernels follow no index that lies outside its image, so any values are safe.
Tensor max_pool2d_route(const Tensor& x, const Tensor& sizes, const Tensor& out_sizes,
                        int64_t out_pixels, bool transposed, const Tensor& indices,
                        const OptionalTensor& windows, const Ints& window) {
  MappingCall pool("max_pool2d_route", x, sizes, out_sizes, out_pixels, transposed);
  const Pooling pooling = read_pooling(pool, window, windows, /*may_dilate=*/true);
  const void* chosen =
      pool.call.read("indices", indices, {pool.original_output.pixels, x.size(1)}, ScalarType::Int);
  Tensor output = pool.allocate_output();
  pool.call.run(MaxRoute{.mapping = pool.mapping,
                         .dtype = pool.call.dtype(),
                         .pooling = pooling,
                         .indices = static_cast<const int32_t*>(chosen),
                         .transposed = transposed});
  return output;
}

}  // namespace

TR_OP(avg_pool2d, TR_LINEAR_MAP
      "Tensor? windows, int[] window, bool count_include_pad, int? divisor) -> Tensor")
TR_OP(max_pool2d,
      "(Tensor x, Tensor sizes, Tensor out_sizes, SymInt out_pixels, Tensor? windows, "
      "int[] window, bool keep_indices) -> (Tensor, Tensor)")
TR_OP(max_pool2d_route, TR_LINEAR_MAP "Tensor indices, Tensor? windows, int[] window) -> Tensor")

}  // namespace torchragged
