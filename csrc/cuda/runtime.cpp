// Every call into the CUDA runtime. Only a kernel's first launch, which loads it, may wait.
#include "cuda/platform.cuh"

namespace torchragged {
namespace {

void expect_success(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  const bool driver = status == cudaErrorInsufficientDriver ||
                      status == cudaErrorUnsupportedPtxVersion ||
                      status == cudaErrorCallRequiresNewerDriver;
  fail("torchragged: CUDA failed to ", action, ": ", cudaGetErrorString(status),
       driver ? ". Update the NVIDIA driver, or install torchragged again with the nvcc of a "
                "toolkit that this driver supports"
              : "");
}

int attribute(const Context& context, cudaDeviceAttr name) {
  int value = 0;
  expect_success(cudaDeviceGetAttribute(&value, name, context.device), "describe the card");
  return value;
}

[[noreturn]] void fail_without_image(const Context& context) {
  const int major = attribute(context, cudaDevAttrComputeCapabilityMajor);
  const int minor = attribute(context, cudaDevAttrComputeCapabilityMinor);
  check(major >= 8, "torchragged needs a card of compute capability 8.0 (Ampere) or later; cuda:",
        context.device, " has ", major, ".", minor, ". Move the batch to the CPU");
  fail("torchragged was built without kernels for cuda:", context.device,
       ". Install it again with TORCH_CUDA_ARCH_LIST=", major, ".", minor,
       " and `pip install --force-reinstall --no-deps --no-cache-dir`");
}

}  // namespace

TR_KERNEL(PrepareStream) {
  static_cast<void>(p);
  // A new thread may have no current context yet.
  expect_success(cudaSetDevice(context.device), "select the card");
  cudaStreamCaptureStatus capture{};
  expect_success(cudaStreamIsCapturing(static_cast<cudaStream_t>(context.stream), &capture),
                 "query the stream");
  check(capture == cudaStreamCaptureStatusNone,
        "torchragged cannot be captured in a CUDA graph, which would replay this batch's image "
        "sizes for every batch. Run it outside the capture, and use torch.compile without "
        "mode=\"reduce-overhead\"");
}

Card current_card(const Context& context) {
#ifdef TR_BUILT_FOR_SM90A
  const bool has_wgmma = attribute(context, cudaDevAttrComputeCapabilityMajor) == 9;
#else
  const bool has_wgmma = false;
#endif
  return {attribute(context, cudaDevAttrMultiProcessorCount),
          attribute(context, cudaDevAttrMaxSharedMemoryPerBlockOptin), has_wgmma};
}

void start_erased_kernel(const Context& context, const void* kernel, const LaunchShape& shape,
                         void** arguments) {
  cudaError_t status = cudaSuccess;
  if (shape.shared_bytes > kSharedBytesWithoutOptIn) {
    // The limit belongs to the kernel on the current device.
    status = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  shape.shared_bytes);
  }
  if (status == cudaSuccess) {
    status = cudaLaunchKernel(kernel, dim3(shape.grid.x, shape.grid.y, shape.grid.z),
                              dim3(shape.threads), arguments, shape.shared_bytes,
                              static_cast<cudaStream_t>(context.stream));
  }
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    fail_without_image(context);
  }
  expect_success(status, "launch a kernel");
}

}  // namespace torchragged
