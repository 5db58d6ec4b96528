// Prints CuTe's account of the tensor-core instructions, one `name: numbers` a line. It shares no
// code with the emulator or the kernels.
#include <cstdio>
// clang-format off
#include <cute/tensor_impl.hpp>
#include <cute/swizzle_layout.hpp>
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>
#include <cute/atom/mma_traits_sm90_gmma.hpp>
// clang-format on
#include <string>

using namespace cute;

// A two-dimensional layout's values, row by row.
template <class AnyLayout>
void show(const std::string& name, AnyLayout layout) {
  std::printf("%s:", name.c_str());
  for (int row = 0; row < size<0>(layout); ++row) {
    for (int column = 0; column < size<1>(layout); ++column) {
      std::printf(" %d", static_cast<int>(layout(row, column)));
    }
  }
  std::printf("\n");
}

template <class Instruction>
void show_mma(const std::string& name) {
  show(name + " a", typename MMA_Traits<Instruction>::ALayout{});
  show(name + " b", typename MMA_Traits<Instruction>::BLayout{});
  show(name + " sums", typename MMA_Traits<Instruction>::CLayout{});
}

template <class Instruction>
void show_copy(const std::string& name) {
  show(name + " from", typename Copy_Traits<Instruction>::SrcLayout{});
  show(name + " to", typename Copy_Traits<Instruction>::DstLayout{});
}

// Where a [kExtent, 64] operand's elements lie, and the descriptors of its four slices.
template <int kExtent, GMMA::Major kMajor>
void show_operand(const std::string& name) {
  const auto layout =
      tile_to_shape(GMMA::Layout_SW128_Atom<half_t, kMajor>{}, Shape<Int<kExtent>, _64>{});
  const auto places = as_position_independent_swizzle_layout(layout);
  show(name, places);
  const auto tensor = make_tensor(make_smem_ptr(static_cast<half_t*>(nullptr)), layout);
  // On the host CuTe complains that it has no shared address, and starts the descriptor at 0.
  const uint64_t first = GMMA::make_gmma_desc<kMajor>(
      local_tile(tensor, Shape<Int<kExtent>, _16>{}, make_coord(0, 0)));
  std::printf("%s descriptors:", name.c_str());
  for (int slice = 0; slice < 4; ++slice) std::printf(" %lu", first + places(0, 16 * slice) / 8);
  std::printf("\n");
}

template <int kColumns>
void show_wgmma() {
  const std::string name = "wgmma " + std::to_string(kColumns);
  show_operand<kColumns, GMMA::Major::K>(name);
  show_operand<kColumns, GMMA::Major::MN>(name + " transposed");
  show(name + " sums", GMMA::CLayout_64xN<kColumns>{});
}

int main() {
  show_wgmma<64>();
  show_wgmma<128>();
  show_wgmma<256>();
  show_mma<SM80_16x8x16_F32F16F16F32_TN>("mma float16");
  show_mma<SM80_16x8x16_F32BF16BF16F32_TN>("mma bfloat16");
  show_mma<SM80_16x8x8_F32TF32TF32F32_TN>("mma float32");
  show_copy<SM75_U32x4_LDSM_N>("ldmatrix");
  show_copy<SM75_U16x8_LDSM_T>("ldmatrix transposed");
}
