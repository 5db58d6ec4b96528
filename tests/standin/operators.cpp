// torch's own operators on the stand-in. Each is held to a card's rules about devices and waits,
// and then runs as the CPU's kernel on host tensors that share the device tensors' memory.
#define TORCH_ASSERT_ONLY_METHOD_OPERATORS
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <map>
#include <mutex>
#include <sstream>

#include "device.h"

namespace standin {
namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using Values = std::vector<IValue>;

const c10::DispatchKeySet kCudaKeys(DispatchKey::CUDA);

Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<at::Device> device, std::optional<bool>,
             std::optional<at::MemoryFormat> format) {
  expect_card(device.value_or(kCard));
  return at::detail::empty_generic(sizes, device_allocator(), kCudaKeys,
                                   c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                     std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                     std::optional<at::Device> device, std::optional<bool>) {
  expect_card(device.value_or(kCard));
  return at::detail::empty_strided_generic(sizes, strides, device_allocator(), kCudaKeys,
                                           c10::dtype_or_default(dtype));
}

// `value` with `change` applied to each defined tensor in it.
IValue map_tensors(const IValue& value, c10::function_ref<Tensor(const Tensor&)> change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& element : value.toListRef()) list.push_back(map_tensors(element, change));
  return list;
}

void for_tensors(const IValue& value, c10::function_ref<void(const Tensor&)> visit) {
  map_tensors(value, [&](const Tensor& tensor) {
    visit(tensor);
    return tensor;
  });
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

void wait_for_card(const std::string& name) {
  ++standin_state.waits;
  TORCH_CHECK(!standin_state.refuse_waits, "called a synchronizing CUDA operation: ", name);
}

void account_for_copy(const Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.is_cuda() && from.is_cuda()) {
    ++standin_state.operators;
    return;
  }
  const bool pinned = is_pinned((to.is_cuda() ? from : to).const_data_ptr());
  if (to.is_cuda()) {
    ++standin_state.uploads;
    standin_state.pageable_uploads += !pinned;
  }
  // The driver stages an upload from pageable memory, but has to finish a download into it.
  if (!non_blocking || (to.is_cpu() && !pinned)) wait_for_card("a copy between host and device");
}

// Whether the host needs values from the device to return a number, or to size the output.
bool reads_back(const c10::OperatorHandle& op, const Values& arguments) {
  const std::string& name = op.schema().name();
  if (name == "aten::index") return false;  // Its masks have been through `nonzero` already.
  if (name == "aten::repeat_interleave") return arguments[1].isNone();
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
}

void apply_rules(const c10::OperatorHandle& op, const Values& arguments) {
  const std::string& name = op.schema().name();
  if (name == "aten::copy_") {
    account_for_copy(arguments[0].toTensor(), arguments[1].toTensor(), arguments[2].toBool());
    return;
  }
  ++standin_state.operators;
  if (reads_back(op, arguments)) wait_for_card(name);
  for (size_t index = 0; index < arguments.size(); ++index) {
    const c10::Argument& formal = op.schema().arguments()[index];
    const bool indices = formal.name() == "indices" && arguments[index].isList();
    for_tensors(arguments[index], [&](const Tensor& tensor) {
      if (indices) {  // Those on the host are uploaded, and masks are counted.
        const bool mask = tensor.scalar_type() == at::kBool && name != "aten::index";
        if (tensor.is_cpu() || mask) wait_for_card(name);
        return;
      }
      TORCH_CHECK(tensor.is_cuda() || (tensor.dim() == 0 && !is_written(formal)),
                  "Expected all tensors to be on the same device, but ", formal.name(), " of ",
                  name, " is on ", tensor.device());
    });
  }
}

void copy_layout(const Tensor& to, const Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(),
                                                  from.storage_offset());
}

Tensor laid_out_like(const Tensor& like, c10::Storage storage, DispatchKey key) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage),
                                                         c10::DispatchKeySet(key), like.dtype());
  copy_layout(tensor, like);
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

c10::Storage copied_to_device(const c10::Storage& host) {
  c10::Storage storage({}, host.nbytes(), device_allocator(), /*resizable=*/true);
  if (host.nbytes() != 0) std::memcpy(storage.mutable_data(), host.data(), host.nbytes());
  return storage;
}

// The host's views of one call's device tensors. What is shared on one side is shared on the other,
// so the CPU kernels' checks of overlap still hold.
class HostViews {
 public:
  Tensor to_host(const Tensor& tensor) {
    if (!tensor.is_cuda()) return tensor;
    for (const auto& [device, host] : pairs_) {
      if (device.is_same(tensor)) return host;
    }
    const Tensor host = laid_out_like(tensor, host_storage(tensor.storage()), DispatchKey::CPU);
    return pairs_.emplace_back(tensor, host).second;
  }

  Tensor to_device(const Tensor& tensor) const {
    for (const auto& [device, host] : pairs_) {
      if (host.is_same(tensor)) return device;
    }
    return laid_out_like(tensor, copied_to_device(tensor.storage()), DispatchKey::CUDA);
  }

  // A kernel may have resized its `out`, and so moved it.
  void follow_resizes() const {
    for (const auto& [device, host] : pairs_) {
      if (host.storage().data() != device.storage().data()) {
        device.unsafeGetTensorImpl()->set_storage_keep_dtype(copied_to_device(host.storage()));
      }
      if (host.sizes() != device.sizes() || host.strides() != device.strides()) {
        copy_layout(device, host);
      }
    }
  }

 private:
  c10::Storage host_storage(const c10::Storage& storage) const {
    for (const auto& [device, host] : pairs_) {
      if (device.storage().is_alias_of(storage)) return host.storage();
    }
    c10::DataPtr borrowed(const_cast<void*>(storage.data()), c10::kCPU);
    return {{}, storage.nbytes(), std::move(borrowed), c10::GetCPUAllocator(), /*resizable=*/true};
  }

  std::vector<std::pair<Tensor, Tensor>> pairs_;
};

// Runs `op` on `device`'s kernel, with its tensors exchanged by `move`.
Values call_on(const c10::OperatorHandle& op, Values values, c10::DeviceType device,
               c10::function_ref<Tensor(const Tensor&)> move) {
  for (IValue& value : values) {
    value = value.isDevice() ? IValue(c10::Device(device)) : map_tensors(value, move);
  }
  const c10::impl::ExcludeDispatchKeyGuard as_a_kernel(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
  const auto key = device == c10::kCPU ? DispatchKey::CPU : DispatchKey::Meta;
  op.redispatchBoxed(c10::DispatchKeySet(key), &values);
  return values;
}

// For each result that is one of the arguments, that argument.
std::optional<Values> returned_arguments(const c10::FunctionSchema& schema,
                                         const Values& arguments) {
  Values results;
  for (const c10::Argument& result : schema.returns()) {
    if (!is_written(result)) return std::nullopt;
    const auto formal = std::ranges::find_if(schema.arguments(), [&](const auto& argument) {
      return is_written(argument) && *argument.alias_info() == *result.alias_info();
    });
    results.push_back(arguments[formal - schema.arguments().begin()]);
  }
  return results;
}

Values run(const c10::OperatorHandle& op, const Values& arguments) {
  HostViews views;
  Values results =
      call_on(op, arguments, c10::kCPU, [&](const Tensor& t) { return views.to_host(t); });
  views.follow_resizes();
  if (auto returned = returned_arguments(op.schema(), arguments)) return *returned;
  for (IValue& result : results) {
    result = map_tensors(result, [&](const Tensor& t) { return views.to_device(t); });
  }
  return results;
}

std::string signature(const c10::OperatorHandle& op, const Values& arguments) {
  std::ostringstream text;
  text << op.operator_name();
  for (const IValue& value : arguments) {
    if (!value.isTensor() && !value.isTensorList() && !value.isOptionalTensorList()) text << value;
    for_tensors(value, [&](const Tensor& t) { text << t.dtype() << t.sizes() << t.strides(); });
    text << ';';
  }
  return text.str();
}

// The results as meta tensors. Many meta kernels are slow Python, so their answers are kept.
Values result_shapes(const c10::OperatorHandle& op, const Values& arguments) {
  static auto& known = *new std::map<std::string, Values>;
  static std::mutex mutex;
  const std::string key = signature(op, arguments);
  std::unique_lock lock(mutex);
  if (known.contains(key)) return known.at(key);
  lock.unlock();  // Python's lock must not be taken under this one.
  Values shapes = call_on(op, arguments, c10::kMeta, [](const Tensor& t) -> Tensor {
    if (!t.is_cuda()) return t;
    return at::detail::empty_strided_meta(t.sizes(), t.strides(), t.scalar_type());
  });
  lock.lock();
  known.emplace(key, shapes);
  return shapes;
}

Values run_dry(const c10::OperatorHandle& op, const Values& arguments) {
  if (auto returned = returned_arguments(op.schema(), arguments)) return *returned;
  const auto start = std::chrono::steady_clock::now();
  Values results = result_shapes(op, arguments);
  const std::chrono::nanoseconds spent = std::chrono::steady_clock::now() - start;
  standin_state.shaping_nanoseconds += spent.count();
  for (IValue& result : results) {
    result = map_tensors(result, [](const Tensor& t) {
      return empty_strided(t.sizes(), t.strides(), t.scalar_type(), {}, {}, {});
    });
  }
  return results;
}

void run_operator(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Values arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  apply_rules(op, arguments);
  // Even a dry run uploads, since the tables that it leaves in the cache serve later runs.
  const bool uploads = op.schema().name() == "aten::copy_" && arguments[1].toTensor().is_cpu();
  const bool dry = standin_state.dry_run && !uploads;
  const Values results = dry ? run_dry(op, arguments) : run(op, arguments);
  stack->insert(stack->end(), results.begin(), results.end());
}

// For operators that only describe memory, whose CPU kernels serve any device.
void run_in_place(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_operator>());
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  for (const char* name :
       {"unfold", "view_as_real", "view_as_complex", "resize_", "is_set_to", "set_.source_Tensor",
        "set_.source_Storage", "set_.source_Storage_storage_offset"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_in_place>());
  }
  // These have a default that would come before the fallback, and that seeks a real CUDA kernel or
  // is made of other operators than a card's kernel is.
  for (const char* name : {"copy_", "convolution", "convolution_backward", "native_group_norm",
                           "native_layer_norm", "silu_backward", "mish_backward"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_operator>());
  }
}

}  // namespace standin
