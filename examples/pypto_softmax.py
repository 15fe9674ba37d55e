"""A PyPTO program: softmax as a loop over tiles of rows. Start it with `tilewright run`."""

import pypto
import torch

Matrix = pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_FP32)
TILE = 16


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def softmax(x: Matrix, out: Matrix):
    rows, columns = x.shape
    pypto.set_vec_tile_shapes(TILE, columns)
    for row in pypto.loop(0, rows, TILE):
        # The last tile sticks out of `x`. Only its valid rows are computed and stored.
        tile = pypto.view(x, [TILE, columns], [row, 0])
        weights = pypto.exp(tile - pypto.amax(tile, -1, keepdim=True))
        out[row:, :] = weights / pypto.sum(weights, -1, keepdim=True)


for count in (1, 37, 1000):
    x = torch.randn(count, 512, device="npu:0")
    out = torch.empty_like(x)
    softmax(x, out)
    torch.testing.assert_close(out, torch.softmax(x, -1))
print(f"one kernel on {x.device}, right for 1, 37 and 1000 rows")
