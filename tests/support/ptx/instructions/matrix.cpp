// A warp's matrix instructions: `ldmatrix`, `stmatrix` and `mma`.
// In every fragment, the four threads `4 * g` to `4 * g + 3` hold line `g`, a word each.
#include "fragments.h"
#include "memory.h"

namespace {

// Matrices of 8 rows of 16 bytes. Thread `8 * m + r` gives the address of row `r` of matrix `m`.
struct Matrices {
  std::vector<Register> registers;
  Address rows;
  bool transposes;

  Matrices(Instruction &in, size_t list_at, size_t address_at)
      : registers(in.list(list_at)),
        rows(in.address(address_at, in.take_space())),
        transposes(in.take("trans")) {
    in.take_sync_aligned(), in.require("m8n8"), in.require("b16"),
        in.require(text("x%zu", registers.size()).c_str());
  }

  // Rows that share banks would only be slow, but no layout of ours should have any.
  std::array<Place, 8> locate_rows(Warp &warp, int matrix) const {
    std::array<Place, 8> places;
    for (int row = 0; row < 8; row++) {
      const int lane = 8 * matrix + row;
      places[row] = locate_shared(warp, lane, rows.space, warp.address(rows, lane), 16, 16);
      for (int other = 0; other < row && !warp.launch.options.allows_bank_conflicts; other++)
        if (places[other].address != places[row].address &&
            (places[other].address - places[row].address) % 128 == 0)
          warp.fault(BANK_CONFLICT, lane,
                     text("rows %d and %d of matrix %d are in the same banks", other, row, matrix));
    }
    return places;
  }

  uint16_t &element(uint16_t (&matrix)[8][8], int lane, int half) const {
    const int line = lane / 4, along = lane % 4 * 2 + half;
    return transposes ? matrix[along][line] : matrix[line][along];
  }
};

Action load_matrices(Instruction &in) {
  return [all = Matrices(in, 0, 1)](Warp &warp) {
    uint16_t matrices[4][8][8];
    for (size_t m = 0; m < all.registers.size(); m++) {
      const auto places = all.locate_rows(warp, m);
      for (int row = 0; row < 8; row++) load(warp, 8 * m + row, places[row], matrices[m][row], 16);
    }
    for (size_t m = 0; m < all.registers.size(); m++)
      for (int lane = 0; lane < WARP; lane++)
        warp[all.registers[m]][lane] =
            all.element(matrices[m], lane, 0) | uint64_t(all.element(matrices[m], lane, 1)) << 16;
  };
}

Action store_matrices(Instruction &in) {
  return [all = Matrices(in, 1, 0)](Warp &warp) {
    for (size_t m = 0; m < all.registers.size(); m++) {
      uint16_t matrix[8][8];
      for (int lane = 0; lane < WARP; lane++)
        for (int half = 0; half < 2; half++)
          all.element(matrix, lane, half) = warp[all.registers[m]][lane] >> 16 * half;
      const auto places = all.locate_rows(warp, m);
      for (int row = 0; row < 8; row++) store(warp, 8 * m + row, places[row], matrix[row], 16);
    }
  };
}

constexpr int MAX_K = 32;

// D = A B + C, with 16 rows and 8 columns. The registers of A alternate between the upper and the lower 8
// rows.
Action multiply(Instruction &in) {
  in.take_sync_aligned(), in.require("row"), in.require("col"), in.expect_operands(4);
  const Fragment d = {in.take_type(), in.list(0)}, a = {in.take_type(), in.list(1)},
                 b = {in.take_type(), in.list(2)}, c = {in.take_type(), in.list(3)};
  const int depth = 4 * b.count();
  if (a.type.bits > 32 || depth > MAX_K || a.count() != 2 * b.count() || c.count() != 4 || d.count() != 4)
    in.refuse("the fragments do not fit the shape");
  in.require(text("m16n8k%d", depth).c_str());
  return [=, saturates = in.take("satfinite")](Warp &warp) {
    double left[16][MAX_K], right[MAX_K][8], sums[16][8];
    const int packed = a.per_register();
    for (int lane = 0; lane < WARP; lane++) {
      const int line = lane / 4, member = lane % 4;
      for (int e = 0; e < packed; e++) {
        for (size_t r = 0; r < a.registers.size(); r++)
          left[line + r % 2 * 8][(r / 2 * 4 + member) * packed + e] = a.get(warp, lane, r, e);
        for (size_t r = 0; r < b.registers.size(); r++)
          right[(r * 4 + member) * packed + e][line] = b.get(warp, lane, r, e);
      }
      for (int e = 0; e < 4; e++)
        sums[line + e / 2 * 8][2 * member + e % 2] =
            c.get(warp, lane, e / c.per_register(), e % c.per_register());
    }
    for (int row = 0; row < 16; row++)
      for (int k = 0; k < depth; k++)
        for (int column = 0; column < 8; column++) sums[row][column] += left[row][k] * right[k][column];
    for (int lane = 0; lane < WARP; lane++) {
      for (Register r : d.registers) warp[r][lane] = 0;
      for (int e = 0; e < 4; e++) {
        const double sum = sums[lane / 4 + e / 2 * 8][lane % 4 * 2 + e % 2];
        const uint64_t bits = encode_sum(d.type, a.type, sum, saturates);
        warp[d.registers[e / d.per_register()]][lane] |= bits << e % d.per_register() * d.type.bits;
      }
    }
  };
}

const Opcodes OPCODES = {{"ldmatrix", load_matrices}, {"stmatrix", store_matrices}, {"mma", multiply}};

}  // namespace
