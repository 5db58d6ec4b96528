// Ops that stand in for kernels of torch's that are slow on [P, C] on the CPU.
#include <cmath>

#include "common/along_side.h"
#include "common/narrow_softmax.h"
#include "common/prelu.h"
#include "common/reduce.h"
#include "common/rows.h"
#include "ops/columns.h"

namespace torchragged {
namespace {

void check_operand(const Call& call) {
  call.check(call.dtype() == Dtype::kFloat32, "takes float32 only");
}

// With `grad`, x is the softmax's result, and this gives the gradient of its input.
Tensor narrow_softmax(const Tensor& x, const OptionalTensor& grad, bool logarithm) {
  Call call("narrow_softmax", x);
  const int32_t channels = call.channels();
  check_operand(call);
  call.check(channels <= NarrowSoftmax::kMostChannels, "expected at most ",
             NarrowSoftmax::kMostChannels, " channels, got ", channels);
  const Ints shape = {x.size(0), channels};
  Tensor output = call.allocate(shape);
  call.run(NarrowSoftmax{.rows = x.size(0),
                         .channels = channels,
                         .logarithm = logarithm,
                         .input = static_cast<const float*>(call.read_main_operand()),
                         .grad = static_cast<const float*>(call.read("grad", grad, shape)),
                         .output = static_cast<float*>(output.data_ptr())});
  return output;
}

// With `grad`, this gives x's gradient, and rows that add up to the slopes'.
std::tuple<Tensor, Tensor> prelu(const Tensor& x, const Tensor& slopes,
                                 const OptionalTensor& grad) {
  Call call("prelu", x);
  check_operand(call);
  const Ints shape = {x.size(0), x.size(1)};
  Tensor output = call.allocate(shape);
  Prelu params{.rows = x.size(0),
               .channels = x.size(1),
               .input = static_cast<const float*>(call.read_main_operand()),
               .slopes = static_cast<const float*>(call.read("slopes", slopes, {x.size(1)})),
               .grad = static_cast<const float*>(call.read("grad", grad, shape)),
               .output = static_cast<float*>(output.data_ptr()),
               .shares = nullptr};
  Tensor shares = call.allocate({grad ? params.chunks() : 0, x.size(1)}, ScalarType::Double);
  params.shares = static_cast<double*>(shares.data_ptr());
  call.run(params);
  return {output, shares};
}

// The second result holds the indices if they are asked for. With `grad`, the first is x's
// gradient.
std::tuple<Tensor, Tensor> reduce_rows(const Tensor& x, const OptionalTensor& grad, int64_t code,
                                       bool with_indices) {
  Call call("reduce_rows", x);
  check_operand(call);
  const int64_t rows = x.size(0);
  call.check(x.size(1) <= NarrowSoftmax::kMostChannels, "expected at most ",
             NarrowSoftmax::kMostChannels, " channels, got ", x.size(1));
  call.check(code >= 0 && code < static_cast<int64_t>(RowReduction::kCount), "unknown reduction ",
             code);
  const auto reduction = static_cast<RowReduction>(code);
  call.check(!grad || reduction >= RowReduction::kProd, "this reduction has no gradient kernel");
  call.check(!with_indices ||
                 (!grad && (reduction == RowReduction::kMax || reduction == RowReduction::kMin)),
             "only a maximum or a minimum has indices");
  Tensor output = call.allocate({rows, grad ? x.size(1) : 1});
  Tensor indices = call.allocate({with_indices ? rows : 0, 1}, ScalarType::Long);
  call.run(
      ReduceRows{.rows = rows,
                 .channels = call.channels(),
                 .reduction = reduction,
                 .input = static_cast<const float*>(call.read_main_operand()),
                 .grad = static_cast<const float*>(call.read("grad", grad, {rows, 1})),
                 .output = static_cast<float*>(output.data_ptr()),
                 .indices = with_indices ? static_cast<int64_t*>(indices.data_ptr()) : nullptr});
  return {output, indices};
}

Strided<float> broadcast(const Call& call, const char* name, const Tensor& operand, int64_t rows,
                         int64_t channels) {
  call.check(operand.defined() && operand.dim() == 2, name, " must have two dimensions");
  const bool one_row = operand.size(0) == 1, one_column = operand.size(1) == 1;
  call.expect(name, operand, {one_row ? 1 : rows, one_column ? 1 : channels});
  return {.data = static_cast<const float*>(operand.const_data_ptr()),
          .row_stride = one_row ? 0 : operand.stride(0),
          .column_stride = one_column ? 0 : operand.stride(1)};
}

void run_arithmetic(Call& call, const Tensor& first, const Tensor& second,
                    const OptionalTensor& sizes, int64_t code, const Tensor& output) {
  check_operand(call);
  call.check(code >= 0 && code < static_cast<int64_t>(Operation::kCount), "unknown operation ",
             code);
  const int64_t rows = output.size(0), channels = output.size(1);
  const Geometry images = sizes ? call.geometry(*sizes, rows) : Geometry{};
  const Arithmetic params{
      .rows = rows,
      .channels = channels,
      .operation = static_cast<Operation>(code),
      .first = broadcast(call, "first", first, rows, channels),
      .second = broadcast(call, "second", second, sizes ? sizes->size(0) : rows, channels),
      .images = sizes ? &images : nullptr,
      .output = static_cast<float*>(output.data_ptr())};
  if (rows > 0 && channels > 0) call.run(params);
}

// The operands broadcast, and may have any strides. With `sizes`, `second` has a row for each
// image.
Tensor arithmetic(const Tensor& first, const Tensor& second, const OptionalTensor& sizes,
                  int64_t code) {
  Call call("arithmetic", first, Items::kLines);
  call.check(second.defined() && second.dim() == 2, "second must have two dimensions");
  const auto size = [&](int axis) { return (first.size(axis) == 1 ? second : first).size(axis); };
  Tensor output = call.allocate({sizes ? first.size(0) : size(0), size(1)});
  run_arithmetic(call, first, second, sizes, code, output);
  return output;
}

void arithmetic_(const Tensor& first, const Tensor& second, const OptionalTensor& sizes,
                 int64_t code) {
  Call call("arithmetic_", first, Items::kLines);
  call.check(first.is_contiguous(), "first must be contiguous");
  run_arithmetic(call, first, second, sizes, code, first);
}

// These columns of the sources, which are counted through them all. They may have any strides.
Tensor join_columns(const std::vector<Tensor>& sources, const Ints& columns) {
  check(!sources.empty(), "join_columns: expected at least one source");
  Call call("join_columns", sources[0]);
  const int64_t rows = sources[0].size(0), bytes = static_cast<int64_t>(sources[0].element_size());
  std::vector<ColumnRun> offered, runs;
  for (const Tensor& source : sources) {
    call.check(source.defined() && source.dim() == 2, "a source must have two dimensions");
    call.expect("a source", source, {rows, source.size(1)});
    const auto* data = static_cast<const char*>(source.const_data_ptr());
    const int64_t row_stride = source.stride(0) * bytes, step = source.stride(1) * bytes;
    for (int64_t column = 0, count = source.size(1); column < count; ++column) {
      offered.push_back({.source = data + (rows > 0 ? column * step : 0),
                         .row_stride = row_stride,
                         .width = bytes});
    }
  }
  for (const int64_t column : columns) {
    call.check(column >= 0 && column < std::ssize(offered), "there is no column ", column);
    const ColumnRun& next = offered[column];
    if (!runs.empty() && runs.back().row_stride == next.row_stride &&
        runs.back().source + runs.back().width == next.source) {
      runs.back().width += bytes;
    } else {
      runs.push_back(next);
    }
  }
  Tensor output = call.allocate({rows, std::ssize(columns)});
  if (output.numel() > 0) {
    call.run(JoinColumns{.rows = rows,
                         .width = std::ssize(columns) * bytes,
                         .count = std::ssize(runs),
                         .runs = runs.data(),
                         .output = static_cast<char*>(output.data_ptr())});
  }
  return output;
}

// `sizes` has a row of SideSizes for each item, and `rows` are the result's.
Tensor along_side(const Tensor& x, const OptionalTensor& grad, const Tensor& sizes, int64_t code,
                  int64_t rows) {
  Call call("along_side", x, Items::kLines);
  check_operand(call);
  call.check(code >= 0 && code < static_cast<int64_t>(SideWork::kCount), "unknown work ", code);
  call.check(sizes.defined() && sizes.dim() == 2, "sizes must have two dimensions");
  const auto work = static_cast<SideWork>(code);
  const int64_t count = sizes.size(0), channels = x.size(1);
  const auto* items =
      static_cast<const SideSizes*>(call.read("sizes", sizes, {count, 3}, ScalarType::Long));
  double whole = 0, reduced = 0;  // These cannot overflow.
  for (const SideSizes& item : std::span(items, count)) {
    call.check(std::min({item.outer, item.length, item.inner}) >= 0 &&
                   std::max({item.outer, item.length, item.inner}) <= kMaxPixels,
               "a size must be 0 to ", kMaxPixels);
    const double lines = static_cast<double>(item.outer * item.inner);
    whole += lines * static_cast<double>(item.length);
    reduced += lines;
  }
  const bool spreads = work == SideWork::kSpreadSum || work == SideWork::kSpreadMean;
  const bool keeps = work >= SideWork::kSoftmax;
  call.check(!grad || work >= SideWork::kMax, "this work has no gradient kernel");
  call.check(static_cast<double>(x.size(0)) == (spreads ? reduced : whole) &&
                 static_cast<double>(rows) == (spreads || keeps || grad ? whole : reduced) &&
                 reduced <= kMaxPixels,
             "the sizes do not add up to ", x.size(0), " rows and a result of ", rows);
  const Ints grad_shape = {keeps ? rows : static_cast<int64_t>(reduced), channels};
  Tensor output = call.allocate({rows, channels});
  const AlongSide params{.count = count,
                         .channels = channels,
                         .items = items,
                         .work = work,
                         .input = static_cast<const float*>(call.read_main_operand()),
                         .grad = static_cast<const float*>(call.read("grad", grad, grad_shape)),
                         .output = static_cast<float*>(output.data_ptr())};
  if (output.numel() > 0) call.run(params);
  return output;
}

Tensor evaluate_batch_norm(const Tensor& x, const Tensor& mean, const Tensor& variance,
                           const OptionalTensor& weight, const OptionalTensor& bias, double eps) {
  Call call("evaluate_batch_norm", x);
  check_operand(call);
  const int32_t channels = call.channels();
  call.check(x.size(0) > 0 && x.size(0) <= kMaxPixels, "expected 1 to ", kMaxPixels, " rows");
  const auto read = [&](const char* name, const OptionalTensor& vector) {
    return static_cast<const float*>(call.read(name, vector, {channels}));
  };
  const float *means = read("mean", mean), *variances = read("variance", variance),
              *weights = read("weight", weight), *biases = read("bias", bias);
  std::vector<float> scale(channels), shift(channels);
  for (int32_t c = 0; c < channels; ++c) {
    scale[c] = static_cast<float>((weights ? weights[c] : 1) / std::sqrt(variances[c] + eps));
    shift[c] = static_cast<float>((biases ? biases[c] : 0) - double{means[c]} * scale[c]);
  }
  const auto rows = static_cast<int32_t>(x.size(0));
  const Image whole[] = {{.height = 1, .width = rows, .offset = 0, .pixels = rows},
                         {.height = 0, .width = 0, .offset = rows, .pixels = 0}};
  Columns columns =
      read_columns(call, {.images = whole, .host = whole, .count = 1, .pixels = rows});
  columns.tables[0] = scale.data();
  columns.tables[1] = shift.data();
  Tensor output = call.allocate(per_pixel(columns));
  call.run(ImageAffine{.columns = columns, .output = output.data_ptr()});
  return output;
}

// For torch's kernels to fill. `like` gives only the type.
Tensor reused_empty(const Tensor& like, const Ints& shape) {
  const Call call("reused_empty", torch::stable::new_empty(like, {0, 1}));
  for (const int64_t size : shape) call.check(size >= 0, "a size must not be negative, got ", size);
  return call.allocate(shape);
}

}  // namespace

TR_CPU_OP(reduce_rows,
          "(Tensor x, Tensor? grad, int reduction, bool with_indices) -> (Tensor, Tensor)")
TR_CPU_OP(arithmetic, "(Tensor first, Tensor second, Tensor? sizes, int operation) -> Tensor")
TR_CPU_OP(arithmetic_, "(Tensor(a!) first, Tensor second, Tensor? sizes, int operation) -> ()")
TR_CPU_OP(join_columns, "(Tensor[] sources, int[] columns) -> Tensor")
TR_CPU_OP(along_side, "(Tensor x, Tensor? grad, Tensor sizes, int work, SymInt rows) -> Tensor")
TR_CPU_OP(
    evaluate_batch_norm,
    "(Tensor x, Tensor mean, Tensor variance, Tensor? weight, Tensor? bias, float eps) -> Tensor")
TR_CPU_OP(reused_empty, "(Tensor like, int[] shape) -> Tensor")
TR_CPU_OP(narrow_softmax, "(Tensor x, Tensor? grad, bool logarithm) -> Tensor")
TR_CPU_OP(prelu, "(Tensor x, Tensor slopes, Tensor? grad) -> (Tensor, Tensor)")

}  // namespace torchragged
