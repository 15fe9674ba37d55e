"""What `print(kernel.lower(...))` says. Line numbers count from each function's `def`, which is line 1."""

import inspect
import re
import runpy

import numpy as np
import pytest
from support import asc_kernels

import tilewright as tw
from tilewright.ascend import pypto


def floats(*shape):
    return np.zeros(shape, np.float32)


X = floats(2048, 512)


class Explained:
    def __init__(self, function, *args, target="cpu"):
        self.lowered = tw.jit(function).lower(*args, target=target)
        self.record = self.lowered._explanation()
        self.before = function.__code__.co_firstlineno - 1

    def words(self, text):
        return re.sub(r"line (\d+)", lambda match: f"line {int(match[1]) - self.before}", text)

    @property
    def lines(self):
        return [sorted({chain[0].line - self.before for chain in k.lines}) for k in self.record.kernels]

    @property
    def apart(self):
        return [self.words(kernel.apart) for kernel in self.record.kernels[1:]]

    @property
    def loops(self):
        return [(x.line.line - self.before, x.is_parallel, self.words(x.reason)) for x in self.record.loops]

    @property
    def stored(self):
        return [(self.words(x.what), x.size, x.reason) for k in self.record.kernels for x in k.stored]


def normalise(x):
    squares = x * x
    scale = tw.rsqrt(tw.mean(squares, axis=-1, keepdims=True))
    return x * scale


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
def test_lines_that_fuse_are_listed_under_one_kernel(target):
    explained = Explained(normalise, X, target=target)
    assert explained.lines == [[2, 3, 4]]
    text = str(explained.lowered)
    assert text.startswith("normalise(x: float32[2048, 512])\n")
    assert f"1 kernel for {target}, 8 MiB moved, 3.15 MFLOP, no workspace" in text
    assert "| return x * scale\n" in text


def reversal(x, y):
    y[...] = x + 1
    x[...] = y[::-1]


def overwriting(x, y):
    y[...] = x[::-1]
    x[...] = 1


def two_shapes(x, y):
    x[...] = 1
    y[:1001, :7] = 2


def around_a_matmul(x, y):
    z = tw.tanh(tw.exp(x) @ y[:512])
    x[...] = z - tw.max(z, axis=1, keepdims=True)


def around_a_grid(x, y):
    x[...] = 1
    for row in tw.grid(y.shape[0]):
        y[row] = x[row] + row
    x[...] = x + y


@pytest.mark.parametrize(
    ("function", "lines", "reasons"),
    [
        (reversal, [[2], [3]], ["line 3 reads elements of `y` that line 2 writes in other tiles"]),
        (overwriting, [[2], [3]], ["line 3 overwrites elements of `x` that line 2 reads in other tiles"]),
        (two_shapes, [[2], [3]], ["it has another shape than the kernel before it, and tiles that fit both"]),
        (around_a_matmul, [[2], [2], [3]], ["a matmul has tiles", "it follows the matmul at line 2"]),
        (around_a_grid, [[2], [3, 4], [5]], ["a grid is a kernel", "nothing fuses with the loop at line 3"]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_each_further_kernel_says_why_it_is_separate(function, lines, reasons):
    explained = Explained(function, X, X.copy())
    assert explained.lines == lines
    assert [given[: len(start)] for given, start in zip(explained.apart, reasons, strict=True)] == reasons


def test_a_tensor_that_a_later_line_moves_to_memory_keeps_its_own_line():
    def decay(x):
        y = x * 2
        for i in range(1, y.shape[0]):
            y[i] += y[i - 1]
        return y

    assert Explained(decay, X).lines == [[2], [3, 4]]


def test_a_kernel_in_a_loop_of_the_host_says_so():
    def smooth(x, steps):
        x[...] = 1
        for _ in range(steps):
            x[...] = x * 0.5

    explained = Explained(smooth, X, 5)
    assert explained.apart == ["nothing fuses into or out of the loop at line 3"]
    assert "runs      5 times, in the loop at line 3" in explained.words(str(explained.lowered))


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
def test_no_kind_of_step_starts_a_kernel_without_a_reason(target):
    def everything(x, y, rows):
        y[rows] = tw.cumulative_sum(x[rows], axis=1)
        if x[0, 0] > 0:
            x[...] = tw.sort(y, axis=1)
        else:
            x[...] = y - tw.mean(y, axis=0)
        tw.print(x[0, 0])
        return x * 2, tw.sum(x * 3, axis=0)

    explained = Explained(everything, X, X.copy(), np.arange(5), target=target)
    assert len(explained.apart) >= 8 and all(explained.apart) and all(explained.lines)
    assert "nothing fuses with the print at line 7, or across it" in explained.apart


def test_the_reasons_follow_the_decision_and_not_the_source():
    """The same function is one kernel when it is small enough for one tile."""
    assert Explained(reversal, floats(8, 8), floats(8, 8)).lines == [[2, 3]]


def test_what_goes_through_the_workspace_says_why():
    def share(x):
        total = tw.sum(x)
        return x / total

    explained = Explained(share, X)
    assert explained.stored == [
        ("a result of line 2", 2048 * 4, "the chunks of a long reduction are shared among tiles"),
        ("a result of line 2", 4, "each tile would repeat the reduction"),
    ]
    assert explained.record.workspace_bytes >= 2049 * 4
    assert explained.apart[-1].startswith("it reads a result of line 2 in tiles of another shape")


def independent(x, y):
    for i in range(x.shape[0]):
        y[i] = x[i] * 2


def recurrent(x, y):
    for i in range(1, x.shape[0]):
        before = y[i - 1] * 2
        y[i] = before + x[i]


def reads_ahead(x, y):
    for i in range(x.shape[0] - 1):
        after = y[i + 1] * 2
        y[i] = after


def carries(x, y):
    total = tw.zeros((512,))
    for i in range(x.shape[0]):
        y[i] = total
        total = x[i] * 2


def stops(x, y):
    for i in range(x.shape[0]):
        if x[i, 0] > 0:
            break
        y[i] = 1


def prints(x, y):
    for i in range(x.shape[0]):
        tw.print(x[i, 0])


def few_and_large(x, y):
    for i in range(x.shape[0] // 1024):
        y[i * 1024 : i * 1024 + 1024] = 1


def nested(x, y):
    for i in range(x.shape[0]):
        for j in range(1, 512):
            y[i, j] = y[i, j - 1]


def first_apart(x, y):
    first = tw.empty((512,))
    for i in range(x.shape[0]):
        if i == 0:
            first[...] = x[0]
        y[i] = first


@pytest.mark.parametrize(
    ("function", "verdicts"),
    [
        (independent, [(2, True, "its iterations are independent")]),
        (recurrent, [(2, False, "line 3 may read what line 4 wrote to `y` in an earlier iteration")]),
        (reads_ahead, [(2, False, "line 4 may overwrite what line 3 read from `y` in an earlier iteration")]),
        (carries, [(3, False, "line 4 may read what line 5 wrote to `total` in an earlier iteration")]),
        (stops, [(2, False, "any iteration may be the last")]),
        (prints, [(2, False, "line 3 prints")]),
        (
            few_and_large,
            [
                (
                    2,
                    False,
                    "its iterations are independent, but not known to be enough for the whole processor",
                )
            ],
        ),
        (
            nested,
            [
                (2, True, "its iterations are independent"),
                (3, False, "line 4 may read what line 4 wrote to `y` in an earlier iteration"),
            ],
        ),
        (
            first_apart,
            [(3, True, "its iterations are independent; its first iteration runs before the rest")],
        ),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_each_loop_says_whether_it_is_parallel_and_why(function, verdicts):
    assert Explained(function, X, X.copy()).loops == verdicts


def test_a_count_that_only_the_run_knows_is_named_and_not_guessed():
    def repeat(x, count):
        for _ in range(count[0]):
            x[...] = x * 2

    explained = Explained(repeat, X, np.ones(1, np.int64))
    text = explained.words(str(explained.lowered))
    assert "runs      repeatedly, in the loop at line 2" in text
    assert "until it runs: the trip count of the loop at line 2" in text
    assert "MiB" not in text


def test_the_schedule_is_that_of_the_call():
    def threads(rows):
        return dict(Explained(normalise, floats(rows, 512)).record.kernels[0].schedule)["threads"]

    assert threads(16).startswith("one") and threads(4096).startswith("all")


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
def test_generated_lines_lead_back_to_their_source(target):
    explained = Explained(normalise, X, target=target)
    [kernel] = explained.record.kernels
    assert "\n".join(line.text for line in kernel.code) in explained.lowered.source

    def origins(pattern):
        return {x.origin[-1].line - explained.before for x in kernel.code if re.search(pattern, x.text)}

    assert (origins("tw_rsqrt"), origins("tw_store.*result0")) == ({3}, {4})


def test_the_compiled_text_depends_on_no_path_or_line_number(tmp_path):
    sources = set()
    for name, blank_lines in (("one.py", 0), ("other.py", 17)):
        text = "import tilewright as tw\n" + "\n" * blank_lines + inspect.getsource(nested)
        (path := tmp_path / name).write_text(text)
        sources.add(tw.jit(runpy.run_path(str(path))["nested"]).lower(X, X.copy()).source)
    assert len(sources) == 1


def test_a_function_with_no_source_or_no_work_is_explained():
    assert "(in <lambda>)" in str(tw.jit(eval("lambda x: x + 1")).lower(X))
    assert "0 kernels for cpu" in str(tw.jit(lambda x: x).lower(X))


def test_a_pypto_kernel():
    import torch

    rows = pypto.Tensor([pypto.DYNAMIC, 64], pypto.DT_FP32)

    @pypto.frontend.jit
    def running_sum(x: rows, out: rows):
        pypto.set_vec_tile_shapes(1, 64)
        for row in pypto.loop(1, x.shape[0]):
            out[row : row + 1, :] = out[row - 1 : row, :] + x[row : row + 1, :]

    text = str(running_sum.lower(torch.zeros(9, 64), torch.zeros(9, 64)))
    assert text.startswith("running_sum(x: float32[9, 64], out: float32[9, 64])")
    assert re.search(
        r"in order: line (\d+) may read what line \1 wrote to `out` in an earlier iteration", text
    )
    assert "512 FLOP" in text


def test_an_asc_kernel():
    x, y, z = np.ones((3, 4096), np.float16)
    text = str(asc_kernels.add.lower(x, y, z, 4, 256, core_num=4))
    assert text.startswith(
        "add(blocks=4, x: float16[4096], y: float16[4096], z: float16[4096], tiles=4, tile=256)"
    )
    assert "tiles     4\n" in text and "reads at most 16 KiB" in text
    assert (z == 1).all()
    with pytest.raises(tw.Error, match="only on the CPU"):
        asc_kernels.add.lower(x, y, z, 4, 256, target="cuda:sm_90")
