"""Random kernels of matmuls whose tiles are large enough for each of a GPU's schedules."""

from fuzzing.cases import array_text, case_text, draw_settings

DTYPES = (*["bfloat16", "float16"] * 3, "float8_e4m3fn", "float8_e5m2", "int8", "float32")
HOPPER_KNOBS = ("warpgroups", "bulk_copies", "persistent")


class MatmulProgram:
    """`a` is (2, m, k), `b` is (2, k, n) and `c` is (2, n, k). `at` has two positions along `m` or `k`."""

    def __init__(self, choices):
        self.choices, self.pick = choices, choices.pick
        self.narrow = self.pick(*DTYPES)
        self.wide = "int32" if self.narrow == "int8" else "float32"
        self.sizes = {
            "m": self.pick(70, 1, 5, 16, 31, 64, 130, 200),
            "n": self.pick(64, 16, 24, 48, 80, 128, 144, 272, 33),
            "k": self.pick(64, 16, 32, 48, 80, 128, 208, 320, 19, 1024, 2048),
        }
        self.rows = self.pick(64, 64, 128, 128, 16, 32, 48, 100, 256)
        self.columns, self.depth = (
            self.pick(64, 128, 16, 32, 48, 96, 256),
            self.pick(64, 32, 16, 128, 48, 24, 512),
        )
        forms = (self._blocked, self._chained, self._recurrent, self._grouped, self._whole, self._decoded)
        self.lines = ["_, m, k = a.shape", "n = b.shape[2]", *choices.call(*forms)]

    def text(self):
        layouts = [self.pick("dense", "dense", "dense", "rotated", "rotated", "padded") for _ in "abc"]
        dtypes = [self.narrow] * 3
        if "float8" in self.narrow:
            dtypes[0] = self.pick(self.narrow, "float8_e5m2")
        call = [
            array_text([2, *(self.sizes[size] for size in shape)], dtype, layout, seed=seed)
            for seed, (shape, dtype, layout) in enumerate(
                zip(("mk", "kn", "nk"), dtypes, layouts, strict=True)
            )
        ]
        call += [array_text([2], "int32", values=(0, 40), seed=self.choices.below(100))]
        settings = [text for text in draw_settings(self.choices) if not text.startswith(HOPPER_KNOBS)]
        if self.choices.chance(70):
            settings = [text for text in settings if not text.startswith(("sm_", "unaligned"))]
            settings += self.pick([], [], [], ["sm_100"], ["sm_120"])
            settings += ["passes for a device"] * ("passes for a device" not in settings)
            settings += [f"{knob}=1" for knob in HOPPER_KNOBS if self.choices.chance(70)]
        return case_text("matmuls", "import tilewright as tw", settings, "a, b, c, at", self.lines, [call])

    def _matmul(self, left, right):
        return f"tw.matmul({left}, {right}, out_dtype=tw.{self.wide})"

    def _zeros(self, *shape):
        return f"tw.zeros(({', '.join(shape)}), dtype=tw.{self.wide})"

    def _narrowed(self, text):
        return f"tw.clip({text}, -3, 3).astype(tw.{self.narrow})"

    def _blocked(self):
        extent = self.pick("k", "k", "min(at[0] * 3, k)", "slice(min(at[1] // 16 * 16, k), k)")
        leaving = self.pick(
            "", "", "", "d.start > at[0]: break", "d.start == 64: continue", "tw.max(total) > 40: break"
        )
        right = self.pick(
            "b[h, d, j]", "b[h, d, j]", "c[h, j, d].mT", self._narrowed("b[h, d, j]"), "b[at[h] % 2, d, j]"
        )
        return [
            f"out = {self._zeros('2', 'm', 'n')}",
            f"for h, i, j in tw.grid(2, m, n, tile=(None, {self.rows}, {self.columns})):",
            f"    total = {self._zeros('i.size', 'j.size')}",
            f"    for d in tw.tiles({extent}, tile={self.depth}):",
            *([f"        if {leaving}"] if leaving else []),
            f"        total += {self._matmul('a[h, i, d]', right)}",
            f"    out[h, i, j] = {self.pick('total', 'total - tw.max(total, 1, keepdims=True)')}",
            "return [out]",
        ]

    def _chained(self):
        """As attention is, and with the keys as the values too."""
        keys = self.pick("c[h, j].mT", "b[h, :, j]")
        return [
            f"out = {self._zeros('2', 'm', 'k')}",
            f"for h, i in tw.grid(2, m, tile=(None, {self.rows})):",
            f"    mixed, top = {self._zeros('i.size', 'k')}, {self._zeros('i.size', '1')}",
            f"    for j in tw.tiles({self.pick('n', 'min(i.stop, n)')}, tile={self.depth}):",
            f"        scores = {self._matmul('a[h, i]', keys)}",
            "        top = tw.maximum(top, tw.max(scores, 1, keepdims=True))",
            f"        mixed = -mixed + {self._matmul(self._narrowed('scores - top + 9'), 'c[h, j]')}",
            "    out[h, i] = mixed + top",
            "return [out]",
        ]

    def _recurrent(self):
        """As chunked linear attention is."""
        return [
            f"out = {self._zeros('2', 'n', 'k')}",
            "for h in tw.grid(2):",
            f"    state = {self._zeros('k', 'k')}",
            f"    for j in tw.tiles(n, tile={self.pick(64, 32, 16)}):",
            f"        out[h, j] = {self._matmul('c[h, j]', self._narrowed('state'))}",
            f"        state += {self._matmul(self.pick('c[h, j].mT', 'b[h, :, j]'), 'c[h, j]')}",
            "return [out]",
        ]

    def _grouped(self):
        product = self._matmul("a[0, i]", "b[e]")
        write = self.pick(
            f"out[e, i] = {product}", f"out[e, i] += {product} * 2", f"tw.atomic_add(out[0], i, {product})"
        )
        return [
            f"out = {self._zeros('2', 'm', 'n')}",
            "for e in tw.grid(2):",
            f"    for i in tw.tiles(slice(min(at[e], m - 1), m), tile={self.rows}):",
            f"        {write}",
            "return [out]",
        ]

    def _whole(self):
        pairs = [("a", "b"), ("a", "b[0]"), ("a[0]", "c[1].mT"), ("b.mT", "a.mT"), ("a[0].mT", "a[1]")]
        return [f"return [{self._matmul(*self.pick(*pairs))}{self.pick('', ' * 2')}]"]

    def _decoded(self):
        """Weights that are unpacked, scaled or gathered."""
        self.sizes["k"] += self.sizes["k"] % 2
        unpacked = "tw.stack([codes & 3, codes >> 2 & 3], -1).reshape(n, k)"
        right = self.pick(
            f"({unpacked} * c[1, :, :1].astype(tw.int8)).astype(c.dtype).mT", "c[at % 2].mT", "(-b)"
        )
        return ["codes = c[0, :, : k // 2].astype(tw.int8)", f"return [{self._matmul('a', right)}]"]
