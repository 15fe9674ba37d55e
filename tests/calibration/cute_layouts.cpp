// Prints CuTe's layouts for the tensor cores, as one line of JSON each. It runs on the host.
#include <cute/atom/mma_atom.hpp>
#include <cute/tensor.hpp>

using namespace cute;
namespace GMMA = SM90::GMMA;

template <class F>
void print_table(const char *name, int rows, int columns, F entry) {
  printf("\"%s\": [", name);
  for (int row = 0; row < rows; row++)
    for (int column = 0; column < columns; column++)
      printf("%s%d%s",
             column ? ", "
             : row  ? ", ["
                    : "[",
             int(entry(row, column)), column + 1 == columns ? "]" : "");
  printf("]");
}

// For each thread and each of its values, the element's place in column-major order.
template <class Layout>
void print_fragment(const char *name, Layout layout) {
  printf(", ");
  print_table(name, size<0>(layout), size<1>(layout),
              [&](int thread, int value) { return layout(thread, value); });
}

template <class Operation>
void print_instruction(const char *name) {
  using Traits = MMA_Traits<Operation>;
  printf("{\"name\": \"%s\"", name);
  print_fragment("a", typename Traits::ALayout{});
  print_fragment("b", typename Traits::BLayout{});
  print_fragment("d", typename Traits::CLayout{});
  printf("}\n");
}

template <class T, class ALayout>
void print_warpgroup() {
  printf("{\"name\": \"wgmma %zu\"", sizeof(T));
  print_fragment("a", ALayout{});
  print_fragment("d", GMMA::CLayout_64x128{});
  printf("}\n");
}

// A tile of 128 rows and four steps along K: each element's byte, and the descriptor of each step.
template <GMMA::Major MAJOR, class T, class Atom>
void print_operand(int span) {
  constexpr int K = 32 / sizeof(T);
  alignas(1024) static T memory[128 * 4 * K];
  const auto tile = make_tensor(make_smem_ptr(memory), tile_to_shape(Atom{}, Shape<_128, Int<4 * K>>{}));
  uint64_t descriptors[4];
  for (int step = 0; step < 4; step++) {
    const auto slice = local_tile(tile, Shape<_128, Int<K>>{}, make_coord(0, step));
    // On the host CuTe leaves the start address out, and prints that it has.
    descriptors[step] =
        GMMA::make_gmma_desc<MAJOR>(slice) + (raw_pointer_cast(slice.data()) - memory) * sizeof(T) / 16;
  }
  printf("{\"name\": \"%s %zu %d\", \"descriptors\": [%lu, %lu, %lu, %lu], ",
         MAJOR == GMMA::Major::K ? "K" : "MN", sizeof(T), span, descriptors[0], descriptors[1],
         descriptors[2], descriptors[3]);
  print_table("bytes", 128, 4 * K, [&](int row, int k) { return (&tile(row, k) - memory) * sizeof(T); });
  printf("}\n");
}

template <GMMA::Major MAJOR, class T>
void print_operands() {
  print_operand<MAJOR, T, GMMA::Layout_INTER_Atom<T, MAJOR>>(0);
  print_operand<MAJOR, T, GMMA::Layout_SW32_Atom<T, MAJOR>>(32);
  print_operand<MAJOR, T, GMMA::Layout_SW64_Atom<T, MAJOR>>(64);
  print_operand<MAJOR, T, GMMA::Layout_SW128_Atom<T, MAJOR>>(128);
}

int main() {
  print_instruction<SM80_16x8x8_F32F16F16F32_TN>("f32.f16.f16 8");
  print_instruction<SM80_16x8x16_F32F16F16F32_TN>("f32.f16.f16 16");
  print_instruction<SM80_16x8x16_F16F16F16F16_TN>("f16.f16.f16 16");
  print_instruction<SM80_16x8x16_F32BF16BF16F32_TN>("f32.bf16.bf16 16");
  print_instruction<SM80_16x8x4_F32TF32TF32F32_TN>("f32.tf32.tf32 4");
  print_instruction<SM80_16x8x8_F32TF32TF32F32_TN>("f32.tf32.tf32 8");
  print_instruction<SM80_16x8x16_S32S8S8S32_TN>("s32.s8.s8 16");
  print_instruction<SM80_16x8x32_S32U8S8S32_TN>("s32.u8.s8 32");
  print_instruction<SM89_16x8x32_F32E4M3E4M3F32_TN>("f32.e4m3.e4m3 32");
  print_instruction<SM89_16x8x32_F32E5M2E4M3F32_TN>("f32.e5m2.e4m3 32");
  print_instruction<SM89_16x8x32_F16E4M3E5M2F16_TN>("f16.e4m3.e5m2 32");
  print_warpgroup<uint8_t, GMMA::ALayout_64x32>();
  print_warpgroup<uint16_t, GMMA::ALayout_64x16>();
  print_warpgroup<uint32_t, GMMA::ALayout_64x8>();
  print_operands<GMMA::Major::K, uint8_t>();
  print_operands<GMMA::Major::K, uint16_t>();
  print_operands<GMMA::Major::K, uint32_t>();
  print_operands<GMMA::Major::MN, uint16_t>();
}
