#include "common/pool.h"

#include "ops/mapping.h"
#include "ops/window.h"

namespace torchragged {
namespace {

// The op is not told whether ceil_mode was set.
bool fits(const WindowAxis& axis, int32_t in, int32_t out) {
  return out == output_size(axis, in) || out == output_size(axis, in, /*ceil_mode=*/true);
}

struct Poolings {
  Pooling plane, depth;  // As `Stacked` takes them.
};

Window with_depth_as_width(const Window& window) { return {.y = window.y, .x = window.z}; }

// Pooling is adaptive if there is neither one window for all images nor one for each.
Poolings read_pooling(MappingCall& pool, const Ints& window, const OptionalTensor& windows,
                      bool may_dilate) {
  Call& call = pool.call;
  constexpr WindowAxis kPlain{.kernel = 1, .stride = 1, .dilation = 1, .before = 0, .after = 0};
  Pooling plane{.adaptive = window.empty() && !windows,
                .window = {kPlain, kPlain},
                .windows = nullptr,
                .count_include_pad = false,
                .divisor = 0};
  Pooling depth = plane;
  if (plane.adaptive) return {plane, depth};
  const int32_t count = pool.original_input.count;
  std::vector<Window> table;
  if (windows) {
    call.check(window.empty(), "got both one window and a window per image");
    const int64_t width = int64_t{5} * pool.sides;
    const Ints rows = pool.per_image("windows", *windows, width);
    const int64_t* row = rows.data();
    Ints fields;
    for (int32_t index = 0; index < count; ++index, row += width) {
      fields.assign(row, row + width);
      try {
        table.push_back(call.window(fields, pool.sides));
      } catch (const std::runtime_error& error) {
        fail(error.what(), " (the window of image ", index, ")");
      }
    }
    plane.windows = call.upload(table.data(), count);
  } else {
    plane.window = call.window(window, pool.sides);
    depth.window = with_depth_as_width(plane.window);
  }
  for (int32_t index = 0; index < count; ++index) {
    const Window& own = windows ? table[index] : plane.window;
    const Image &in = pool.original_input.host[index], &out = pool.original_output.host[index];
    call.check(may_dilate || (own.z.dilation == 1 && own.y.dilation == 1 && own.x.dilation == 1),
               "average pooling has no dilation");
    if (!fits(own.y, in.height, out.height) || !fits(own.x, in.width, out.width) ||
        (pool.sides == 3 && !fits(own.z, in.depth(), out.depth()))) {
      call.check(false, "this window does not turn image ", index, " of ", pool.describe(in),
                 " into ", pool.describe(out));
    }
  }
  if (windows && pool.sides == 3) {
    for (Window& own : table) own = with_depth_as_width(own);
    depth.windows = call.upload(table.data(), count);
  }
  return {plane, depth};
}

template <class OnVolumes, class Params>
void run_pooling(MappingCall& pool, const Params& params, const Pooling& depth) {
  if (pool.sides == 2) return pool.call.run(params);
  pool.call.run(OnVolumes{.plane = params, .depth = depth, .slices = pool.slices});
}

template <int kSides>
Tensor avg_pool(const Tensor& x, const Tensor& sizes, const Tensor& out_sizes, int64_t out_pixels,
                bool transposed, const OptionalTensor& windows, const Ints& window,
                bool count_include_pad, std::optional<int64_t> divisor) {
  MappingCall pool(kSides == 2 ? "avg_pool2d" : "avg_pool3d", x, sizes, out_sizes, out_pixels,
                   transposed, kSides);
  pool.call.check(divisor != 0, "divisor must not be zero");
  auto [plane, depth] = read_pooling(pool, window, windows, /*may_dilate=*/false);
  plane.count_include_pad = depth.count_include_pad = count_include_pad;
  plane.divisor = depth.divisor = divisor.value_or(0);
  Tensor output = pool.allocate_output();
  const AvgPool params{.mapping = pool.mapping,
                       .dtype = pool.call.dtype(),
                       .pooling = plane,
                       .transposed = transposed};
  run_pooling<AvgPool3d>(pool, params, depth);
  return output;
}

template <int kSides>
std::tuple<Tensor, Tensor> max_pool(const Tensor& x, const Tensor& sizes, const Tensor& out_sizes,
                                    int64_t out_pixels, const OptionalTensor& windows,
                                    const Ints& window, bool keep_indices) {
  MappingCall pool(kSides == 2 ? "max_pool2d" : "max_pool3d", x, sizes, out_sizes, out_pixels,
                   /*transposed=*/false, kSides);
  const auto [plane, depth] = read_pooling(pool, window, windows, /*may_dilate=*/true);
  Tensor output = pool.allocate_output();
  Tensor indices = pool.call.allocate({keep_indices ? out_pixels : 0, x.size(1)}, ScalarType::Int);
  const MaxPool params{
      .mapping = pool.mapping,
      .dtype = pool.call.dtype(),
      .pooling = plane,
      .indices = keep_indices ? static_cast<int32_t*>(indices.data_ptr()) : nullptr};
  run_pooling<MaxPool3d>(pool, params, depth);
  return {output, indices};
}

// Kernels follow no index that lies outside its image, so any values are safe.
template <int kSides>
Tensor max_pool_route(const Tensor& x, const Tensor& sizes, const Tensor& out_sizes,
                      int64_t out_pixels, bool transposed, const Tensor& indices,
                      const OptionalTensor& windows, const Ints& window) {
  MappingCall pool(kSides == 2 ? "max_pool2d_route" : "max_pool3d_route", x, sizes, out_sizes,
                   out_pixels, transposed, kSides);
  const auto [plane, depth] = read_pooling(pool, window, windows, /*may_dilate=*/true);
  const void* chosen =
      pool.call.read("indices", indices, {pool.original_output.pixels, x.size(1)}, ScalarType::Int);
  Tensor output = pool.allocate_output();
  const MaxRoute params{.mapping = pool.mapping,
                        .dtype = pool.call.dtype(),
                        .pooling = plane,
                        .indices = static_cast<const int32_t*>(chosen),
                        .transposed = transposed};
  run_pooling<MaxRoute3d>(pool, params, depth);
  return output;
}

constexpr auto &avg_pool2d = avg_pool<2>, &avg_pool3d = avg_pool<3>;
constexpr auto &max_pool2d = max_pool<2>, &max_pool3d = max_pool<3>;
constexpr auto &max_pool2d_route = max_pool_route<2>, &max_pool3d_route = max_pool_route<3>;

}  // namespace

#define TR_AVG_POOL \
  TR_LINEAR_MAP "Tensor? windows, int[] window, bool count_include_pad, int? divisor) -> Tensor"
#define TR_MAX_POOL                                                                 \
  "(Tensor x, Tensor sizes, Tensor out_sizes, SymInt out_pixels, Tensor? windows, " \
  "int[] window, bool keep_indices) -> (Tensor, Tensor)"
#define TR_MAX_ROUTE TR_LINEAR_MAP "Tensor indices, Tensor? windows, int[] window) -> Tensor"

TR_OP(avg_pool2d, TR_AVG_POOL)
TR_OP(avg_pool3d, TR_AVG_POOL)
TR_OP(max_pool2d, TR_MAX_POOL)
TR_OP(max_pool3d, TR_MAX_POOL)
TR_OP(max_pool2d_route, TR_MAX_ROUTE)
TR_OP(max_pool3d_route, TR_MAX_ROUTE)

}  // namespace torchragged
