#include "ops/call.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "ops/memory_cache.h"
#include "ops/process_lock.h"
#include "ops/table_cache.h"

namespace torchragged {
namespace {

constexpr int64_t kMaxChannels = 1 << 24;
constexpr int64_t kMaxLines = 1 << 30;  // Geometry::find adds two indices.

using StreamGetter = int32_t (*)(int32_t, void**);

// Looked up at run time, since linking libtorch_cuda would break the import under CPU-only torch.
StreamGetter stream_getter() {
  static constinit void* symbol = nullptr;
  const auto lock = lock_process_state();
  if (symbol == nullptr) {
    void* library = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
    symbol = library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
    check(symbol != nullptr, "torchragged needs a CUDA build of torch for CUDA tensors");
  }
  return reinterpret_cast<StreamGetter>(symbol);
}

void* current_cuda_stream(int device) {
  void* stream = nullptr;
  check(stream_getter()(device, &stream) == 0, "torch gave no current CUDA stream");
  return stream;
}

template <class Shape>
std::string describe(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

std::string describe_device(const Tensor& tensor) {
  if (tensor.is_cuda()) return "cuda:" + std::to_string(tensor.get_device_index());
  return tensor.is_cpu() ? "cpu" : "another device";
}

}  // namespace

Call::Call(const char* op, const Tensor& main_operand, Items items)
    : op_(op), main_operand_(main_operand), items_(items) {
  check(main_operand.defined() && main_operand.dim() == 2,
        "expected packed values of shape [pixels, channels]");
  const int64_t least = items == Items::kLines ? 0 : 1;
  check(main_operand.size(1) >= least && main_operand.size(1) <= kMaxChannels, "expected ", least,
        " to ", kMaxChannels, " channels, got ", main_operand.size(1));
  if (main_operand.is_cuda()) {
    device = main_operand.get_device_index();
    guard_.emplace(device);
    stream = current_cuda_stream(device);
    run(PrepareStream{});
  }
}

Dtype Call::dtype(std::optional<ScalarType> type) const {
  const ScalarType given = type.value_or(main_operand_.scalar_type());
  switch (given) {
    case ScalarType::Float:
      return Dtype::kFloat32;
    case ScalarType::Double:
      return Dtype::kFloat64;
    case ScalarType::Half:
      return Dtype::kFloat16;
    case ScalarType::BFloat16:
      return Dtype::kBFloat16;
    default:
      fail(op_, ": expected dtype float32, float16, bfloat16 or float64, got ", toString(given),
           "; convert the batch first, as with .float()");
  }
}

Activation Call::activation(int64_t code) const {
  check(code >= 0 && code < static_cast<int64_t>(Activation::kCount), "unknown activation ", code);
  return static_cast<Activation>(code);
}

Window Call::window(const Ints& fields, int sides) const {
  check(std::ssize(fields) == int64_t{5} * sides, "a window has ", 5 * sides, " fields, got ",
        fields.size());
  for (const int64_t field : fields) {
    check(field >= -kMaxSide && field <= kMaxSide, "a window's ", field, " is past the limit of ",
          kMaxSide);
  }
  const auto axis = [&](const int64_t* field) {
    check(field[0] > 0 && field[1] > 0 && field[2] > 0,
          "kernel size, stride and dilation must be positive");
    check((field[0] - 1) * field[2] < kMaxSide, "the dilated kernel is wider than ", kMaxSide);
    const auto at = [&](int index) { return static_cast<int32_t>(field[index]); };
    return WindowAxis{
        .kernel = at(0), .stride = at(1), .dilation = at(2), .before = at(3), .after = at(4)};
  };
  if (sides == 2) return {.y = axis(fields.data()), .x = axis(fields.data() + 5)};
  return {.y = axis(fields.data() + 5), .x = axis(fields.data() + 10), .z = axis(fields.data())};
}

Geometry Call::geometry(const Tensor& sizes, int64_t pixels, int sides) {
  check(sizes.defined() && sizes.is_cpu() && sizes.scalar_type() == ScalarType::Long &&
            sizes.dim() == 2 && sizes.size(1) == sides,
        "image sizes must be an int64 CPU tensor of shape [images, ", sides, "]");
  const int64_t count = sizes.size(0);
  const bool lines = items_ == Items::kLines;
  const int64_t least = lines ? 0 : 1, most = lines ? kMaxLines : kMaxImages;
  const int64_t longest = lines ? kMaxPixels : kMaxSide;
  check(count >= least && count <= most, "expected ", least, " to ", most, " images, got ", count);
  const auto* size = static_cast<const int64_t*>(contiguous(sizes));
  std::vector<Image>& table = tables_.emplace_back(count + 1);
  int64_t offset = 0;
  for (int64_t index = 0; index < count; ++index) {
    const int64_t* end = size + sides * (index + 1);
    const int64_t depth = sides == 3 ? end[-3] : 1, height = end[-2], width = end[-1];
    if (std::min({depth, height, width}) < least || std::max({depth, height, width}) > longest) {
      fail(op_, ": image ", index, " is ", sides == 3 ? std::to_string(depth) + "x" : "", height,
           "x", width, "; a side must be ", least, " to ", longest);
    }
    const int64_t own = depth * std::min(height * width, kMaxPixels + 1);
    check(offset + own <= kMaxPixels, "a batch holds at most ", kMaxPixels, " pixels");
    table[index] = {.height = static_cast<int32_t>(height),
                    .width = static_cast<int32_t>(width),
                    .offset = static_cast<int32_t>(offset),
                    .pixels = static_cast<int32_t>(own)};
    offset += own;
  }
  check(offset == pixels, "the image sizes add up to ", offset, " pixels, not ", pixels);
  table[count] = {.height = 0, .width = 0, .offset = static_cast<int32_t>(offset), .pixels = 0};
  return {.images = runs_cuda_kernels() ? upload(table.data(), count + 1) : table.data(),
          .host = table.data(),
          .count = static_cast<int32_t>(count),
          .pixels = static_cast<int32_t>(offset)};
}

void Call::expect(const char* name, const Tensor& tensor, const Ints& shape,
                  std::optional<ScalarType> type) const {
  check(tensor.defined(), name, " is missing");
  if (tensor.is_cpu() != main_operand_.is_cpu() ||
      (!tensor.is_cpu() && tensor.get_device_index() != main_operand_.get_device_index())) {
    fail(op_, ": ", name, " is on device ", describe_device(tensor), " but the batch is on ",
         describe_device(main_operand_));
  }
  const ScalarType expected = type.value_or(main_operand_.scalar_type());
  if (tensor.scalar_type() != expected) {
    fail(op_, ": ", name, " has dtype ", toString(tensor.scalar_type()), " where ",
         toString(expected), " is needed");
  }
  if (!std::ranges::equal(tensor.sizes(), shape)) {
    fail(op_, ": ", name, " has shape ", describe(tensor.sizes()), " where ", describe(shape),
         " is needed");
  }
}

const void* Call::read(const char* name, const OptionalTensor& tensor, const Ints& shape,
                       std::optional<ScalarType> type) {
  if (!tensor) return nullptr;
  expect(name, *tensor, shape, type);
  return contiguous(*tensor);
}

const void* Call::read_main_operand() { return contiguous(main_operand_); }

Tensor Call::allocate(const Ints& shape, std::optional<ScalarType> type) const {
  Ints strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) {
    strides[axis - 1] = strides[axis] * std::max<int64_t>(shape[axis], 1);
  }
  const ScalarType element = type.value_or(main_operand_.scalar_type());
  if (main_operand_.is_cpu()) {
    if (OptionalTensor reused = cached_empty(shape, strides, element)) return *std::move(reused);
  }
  return allocate_strided(shape, strides, element);
}

Tensor Call::allocate_strided(const Ints& shape, const Ints& strides, ScalarType type) const {
  using torch::stable::detail::from;
  using torch::stable::detail::to;
  AtenTensorHandle handle = nullptr;
  const bool cuda = main_operand_.is_cuda();
  const auto status = aoti_torch_empty_strided(
      static_cast<int64_t>(shape.size()), shape.data(), strides.data(), to<int32_t>(from(type)),
      cuda ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu(), cuda ? device : -1,
      &handle);
  if (status != AOTI_TORCH_SUCCESS) {
    fail(op_, ": out of memory on ", describe_device(main_operand_), " for a tensor of ",
         describe(shape));
  }
  Tensor tensor(handle);
  if (!cuda) prefer_huge_pages(tensor);
  return tensor;
}

void* Call::scratch_bytes(int64_t bytes) {
  return keep(allocate({std::max<int64_t>(bytes, 1)}, ScalarType::Byte));
}

const void* Call::upload_bytes(const void* host, int64_t bytes) {
  if (runs_cuda_kernels()) return keep(table_on_device(main_operand_, stream, host, bytes));
  return std::memcpy(scratch_bytes(bytes), host, bytes);
}

void Call::run_parallel(int64_t count, int64_t grain, ErasedBody call, const void* body) {
  torch::stable::parallel_for(0, count, grain,
                              [&](int64_t begin, int64_t end) { call(body, begin, end); });
}

bool Call::runs_cuda_kernels() const { return main_operand_.is_cuda() || option("emulated"); }

void* Call::keep(Tensor tensor) { return kept_.emplace_back(std::move(tensor)).data_ptr(); }

const void* Call::contiguous(const Tensor& tensor) {
  // A slice of a batch may start anywhere, and CUDA kernels add in another order if it is
  // unaligned.
  const bool aligned = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
  if (tensor.is_contiguous() && (aligned || !option("exact") || !runs_cuda_kernels())) {
    return tensor.const_data_ptr();
  }
  note("copied an operand");
  return keep(tensor.is_contiguous() ? torch::stable::clone(tensor)
                                     : torch::stable::contiguous(tensor));
}

}  // namespace torchragged
