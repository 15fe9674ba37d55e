"""A call of one of `tw.ops`, with any options, sizes and strides, and perhaps its backward.

A size is a letter. Those in capitals differ in the second call, which may be served by the same variant.
"""

from fuzzing.cases import array_text, case_text, draw_settings

IMPORTS = "import torch\n\nfrom tilewright import ops"
LAYOUTS = (*["dense"] * 8, "transposed", "padded", "rotated", "every other")
ROWS, LENGTHS = (3, 1, 2, 8, 9, 17, 40, 70), (5, 1, 2, 8, 9, 31, 64, 65, 130, 270)
WIDTHS, HEAD_SIZES = (8, 1, 3, 16, 33, 64, 100, 128, 264), (16, 8, 32, 64, 24, 80, 128, 5)
ACTIVATIONS = ("'silu'", "'gelu'")


class OperatorProgram:
    def __init__(self, choices):
        self.choices, self.pick = choices, choices.pick
        self.dtype = self.pick("float32", "float32", "bfloat16", "float16", "float64")
        self.settings = [*draw_settings(choices), *["gradients"] * choices.chance(45)]
        # For each parameter, a function from the sizes and a seed to its text.
        self.parameters, self.sizes = {}, {}
        forms = (
            self._norm,
            self._rows,
            self._loss,
            self._rope,
            self._convolution,
            self._linear,
            self._experts,
        )
        self.call = choices.call(*forms, self._quantized, self._attention, self._attention, self._paged)

    def text(self):
        calls = []
        for seed in range(1 + self.choices.chance(40)):
            sizes = {
                letter: options[0] if letter.islower() or not seed else self.pick(*options)
                for letter, options in self.sizes.items()
            }
            calls.append([text(sizes, 10 * seed + n) for n, text in enumerate(self.parameters.values())])
        lines = [f"y = {self.call}", f"return [{self.pick('y', 'y', 'y * 2', 'y * y')}]"]
        return case_text("operators", IMPORTS, self.settings, ", ".join(self.parameters), lines, calls)

    def _sizes(self, **options):
        self.sizes |= {letter: (self.pick(*values), *values) for letter, values in options.items()}

    def _tensor(self, name, shape, dtype=None, values="'normal'"):
        """`shape` and `values` are expressions in the sizes."""
        layout = self.pick(*LAYOUTS)
        self.parameters[name] = lambda sizes, seed: array_text(
            eval(f"[{shape}]", {}, sizes), dtype or self.dtype, layout, eval(values, {}, sizes), seed
        )
        return name

    def _indices(self, name, shape, low, high):
        return self._tensor(name, shape, self.pick("int64", "int32"), f"({low}, {high})")

    def _bounds(self, name, count, last, *, from_zero):
        """Ascending, and up to `last`."""
        eighths = sorted(self.pick(8, 0, 1, 3, 4, 7) for _ in range(count))
        self.parameters[name] = lambda sizes, _: (
            f"torch.tensor({[0] * from_zero + [sizes[last] * n // 8 for n in eighths]}, dtype=torch.int32)"
        )
        return name

    def _options(self, **options):
        """Some of them. Each has a tuple of values, or a function that adds a parameter."""
        chosen = [name for name in options if self.choices.chance(35)]
        values = (
            options[name]() if callable(options[name]) else self.pick(*options[name]) for name in chosen
        )
        return "".join(f", {name}={value}" for name, value in zip(chosen, values, strict=True))

    def _norm(self):
        self._sizes(B=(1, 2, 3), N=ROWS, k=(*WIDTHS[2:], 1024, 1100, 4096))
        given = f"{self._tensor('x', self.pick('N, k', 'B, N, k', 'k'))}, {self._tensor('weight', 'k')}"
        return self.choices.call(
            lambda: f"ops.rmsnorm({given}{self._options(weight_offset=[1.0], cast_before_weight=[True])})",
            lambda: f"ops.layernorm({given}, {self.pick('None', self._tensor('bias', 'k'))})",
        )

    def _rows(self):
        self._sizes(B=(1, 2, 3), N=ROWS, K=(*WIDTHS, 700, 2048))
        self._tensor("x", "B, N, 2 * K")
        return self.pick(
            *(f"ops.softmax(x, {axis})" for axis in (-1, 0, 1)),
            "ops.silu_and_mul(x)",
            "ops.gelu_and_mul(x, 'tanh')",
            "ops.softmax(ops.gelu_and_mul(x), -1)",
        )

    def _loss(self):
        self._sizes(B=(1, 2), N=ROWS, k=WIDTHS, c=(10, 2, 64, 333, 1920, 2100))
        self._indices("target", "B, N", 0, "c")
        options = self._options(reduction=["'sum'", "'none'"], label_smoothing=[0.1], ignore_index=[1])
        if self.choices.chance(40):
            return f"ops.cross_entropy({self._tensor('logits', 'B, N, c')}, target{options})"
        self._tensor("x", "B, N, k"), self._tensor("weight", "c, k")
        options += self._options(bias=lambda: self._tensor("bias", "c"), softcap=[3.0], z_loss=[0.01])
        return f"ops.linear_cross_entropy(x / 8, weight, target{options})"

    def _rope(self):
        self._sizes(B=(1, 2), h=(1, 3), N=ROWS, k=(4, 1, 8, 20, 32, 64))
        rest, table = self.pick(0, 0, 6, 16), self.pick("N, k", "B, 1, N, k")
        self._tensor("x", f"B, h, N, 2 * k + {rest}"), self._tensor("cos", table), self._tensor("sin", table)
        partly = f", rotary_dim={2 * self.sizes['k'][0]}" * bool(rest)
        return f"ops.rope(x, cos, sin{partly}{self._options(interleaved=[True])})"

    def _convolution(self):
        self._sizes(B=(1, 2), c=WIDTHS[:6], N=LENGTHS, t=(4, 2, 3, 7, 20))
        self._tensor("x", "B, c, N"), self._tensor("weight", "c, t")
        options = self._options(
            bias=lambda: self._tensor("bias", "c"),
            activation=ACTIVATIONS,
            initial_states=lambda: self._tensor("states", "B, c, t - 1"),
        )
        if self.choices.chance(20):
            return f"ops.causal_conv1d(x, weight{options}, return_final_states=True)[{self.pick(0, 1)}]"
        return f"ops.causal_conv1d(x, weight{options})"

    def _linear(self):
        self._sizes(B=(1, 2), M=(*ROWS, 130), n=WIDTHS, k=(*WIDTHS, 600))
        self._tensor("x", self.pick("M, k", "B, M, k", "k")), self._tensor("weight", "n, k")
        options = self._options(bias=lambda: self._tensor("bias", "n"), activation=ACTIVATIONS)
        return f"ops.linear(x / 8, weight{options})"

    def _quantized(self):
        self._sizes(M=(1, *ROWS), n=WIDTHS, k=(*WIDTHS, 256, 600))
        self._tensor("x", "M, k"), self._tensor("codes", "n, k", "int8", "(-100, 100)")
        how = f"{self.pick(8, 4)}, {self.pick(32, 32, 8, 64, 128)}{self._options(zero_points=[True])}"
        self.settings += ["coarse"] * (rounds := self.choices.chance(50))
        options = self._options(bias=lambda: self._tensor("bias", "n"), activation=ACTIVATIONS)
        return f"ops.quantized_linear(x, ops.quantize(codes / 512, {how}){options}, quantize_input={rounds})"

    def _experts(self):
        self._sizes(M=(*ROWS, 140), e=(4, 1, 3, 8), h=WIDTHS[:7], k=WIDTHS[:8], t=(2, 1, 3))
        self._tensor("x", "M, k")
        if self.choices.chance(50):
            ends = self._bounds("ends", self.sizes["e"][0], "M", from_zero=False)
            return f"ops.grouped_matmul(x / 8, {self._tensor('weights', 'e, k, h')}, {ends})"
        (
            self._tensor("gate_up", "e, 2 * h, k"),
            self._tensor("down", "e, k, h"),
            self._tensor("weights", "M, t"),
        )
        return (
            f"ops.moe_experts(x / 8, gate_up, down, weights / 8, {self._indices('experts', 'M, t', -1, 'e')})"
        )

    def _scoring(self):
        return self._options(
            causal=[True, True, False],
            scale=[0.1],
            window=[1, 4, 50, (3, 0), (70, 2), (-1, 5), (0, -1)],
            softcap=[2.0],
            sinks=lambda: self._tensor("sinks", "h * g"),
        )

    def _attention(self):
        self._sizes(B=(1, 2), h=(1, 2), g=(1, 1, 2, 3), M=LENGTHS[:-1], N=LENGTHS, k=HEAD_SIZES)
        is_packed, keys = self.choices.chance(25), self.pick("M", "N")
        batch = "1" if is_packed else "B"
        self._tensor("q", f"{batch}, h * g, M, k")
        self._tensor("k", f"{batch}, h, {keys}, k"), self._tensor("v", f"{batch}, h, {keys}, k")
        if is_packed:
            count = self.pick(2, 1, 4)
            options = f", cu_seqlens={self._bounds('starts', count, 'M', from_zero=True)}"
            if keys == "N":
                options += f", cu_seqlens_k={self._bounds('key_starts', count, 'N', from_zero=True)}"
        else:
            shape = self.pick(f"M, {keys}", f"B, 1, 1, {keys}", f"B, h * g, M, {keys}")
            kind = self.pick(("bool", "'small'"), ())
            options = self._options(mask=lambda: self._tensor("mask", shape, *kind))
        return f"ops.attention(q, k, v{options}{self._scoring()})"

    def _paged(self):
        self._sizes(B=(2, 1, 3), h=(1, 2), g=(1, 4, 3), p=(16, 1, 5, 32, 128), T=(3, 1, 6, 20), k=HEAD_SIZES)
        self._tensor("q", self.pick("B, h * g, k", "B, h * g, 3, k"))
        self._tensor("keys", "7, h, p, k"), self._tensor("values", "7, h, p, k")
        self._indices("table", "B, T", 0, 7), self._indices("lengths", "B", 0, "T * p + 1")
        self.settings = [name for name in self.settings if name != "gradients"]
        return f"ops.paged_attention(q, keys, values, table, lengths{self._scoring()})"
