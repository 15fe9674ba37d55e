"""Prints matmuls, and the copies that bring their operands into shared memory."""

from __future__ import annotations

from tilewright.backends.code import element_type, number_suffix
from tilewright.backends.cuda.chips import WARP
from tilewright.backends.cuda.fragments import FLOAT8, FRAGMENT_LANES, STEP_BYTES, step_count
from tilewright.backends.cuda.nests import NestPrinter
from tilewright.backends.cuda.passes.operand_layouts import uses_tensor_cores
from tilewright.backends.cuda.vectors import start_of_part
from tilewright.ir import device, ops
from tilewright.ir.device import SharedCopy
from tilewright.ir.ops import Op, Store, Value
from tilewright.ir.placement import Layout, Registers, Ring, Shared, number


class MatmulPrinter(NestPrinter):
    def staged(self, access: Op) -> str:
        """The slot that a copy fills, or that a load reads."""
        assert isinstance(access, ops.Load | SharedCopy) and isinstance(access.buffer.placement, Shared)
        buffer, slot, swizzle = access.buffer, access.map.index[0], access.buffer.placement.swizzle
        facts = element_type(buffer.dtype), *buffer.shape[1:], buffer.strides[1], swizzle
        known = self.code.recall(("slot", slot))
        text = known.text if known else f"(uint32_t)({self.code.index(slot)})"
        if isinstance(buffer.placement, Ring):
            text = f"{buffer.name}_ring.slot"
        return f"tw_staged<{', '.join(map(str, facts))}>{{{buffer.name}, {text}}}"

    def print_copy(self, copy: SharedCopy) -> None:
        if isinstance(copy, device.TransposingCopy):
            self.code.add(
                f"tw_transpose_bytes<{self.threads}>({self.staged(copy)}, {self.staged(copy.value)});"
            )
            return
        view, index, name = self.view(copy.value), self.code.index, copy.buffer.name
        source = f"&{view.buffer.name}[{index(view.start)}]"
        if isinstance(copy, device.RowCopy):
            count = index(view.shape[0])
            if copy.part is not None:
                start = start_of_part(copy.part, self.code)
                source, count = f"{source} + {start}", f"tw_min({count}, {index(copy.length)} - {start})"
            call = f"tw_start_row<{self.threads}>({name}, {source}, {count})"
            self.code.add(f"const {element_type(copy.buffer.dtype)} *const {name}_row = {call};")
            return
        arguments = ", ".join([self.staged(copy), source, *map(index, (*view.strides, *view.shape))])
        self.code.add(
            f"tw_stage<{self.threads}, {copy.piece_bytes}, {flag(copy.is_asynchronous)}>({arguments});"
        )

    def print_matmul(self, store: Store, op: ops.Matmul) -> None:
        code, sums, k = self.code, store.buffer, op.a.shape[1]
        assert isinstance(sums.placement, Registers)
        a = self.view(op.a).buffer
        is_held = isinstance(a.placement, Registers)
        left = f"tw_held({a.name}, {code.index(k)})" if is_held else self._operand(op.a, side=0)
        steps = step_count(k.high * op.a.dtype.itemsize, STEP_BYTES)
        facts = [_slabs(sums.placement.layout), _method(op), str(steps)]
        if isinstance(store, device.WarpgroupMatmul):
            function = f"tw_multiply_by_warpgroups<{', '.join(facts)}, {flag(bool(op.addend))}>"
        else:
            if not op.addend:
                code.add(f"tw_clear({sums.name});")
            function = f"tw_multiply<{', '.join(facts)}>"
        code.add(
            f"{function}({sums.name}, {left}, {self._operand(op.b, side=1)}, {code.index(op.shape[0])});"
        )

    def _operand(self, load: Value, side: int) -> str:
        along_k = self.view(load).strides[side] != 1
        return f"tw_operand_in<{flag(along_k)}>({self.staged(load)})"


def _slabs(layout: Layout) -> str:
    facts = [number(layout.rows, WARP, 0), number(layout.rows, 0, 2)]
    if far := layout.far_digit:
        facts += [far.divisor // WARP, number(layout.vectors, far.divisor, 0) * FRAGMENT_LANES]
    return f"tw_slabs<{', '.join(map(str, facts))}>"


def _method(op: ops.Matmul) -> str:
    """The type in `matmul.cuh` that multiplies these dtypes."""
    kind = "tf32" if op.tf32 else number_suffix(op.a.dtype)
    if op.a.dtype in FLOAT8:
        kind += f"_{number_suffix(op.b.dtype)}"
    return f"tw_by_{'mma' if uses_tensor_cores(op) else 'fma'}_{kind}"


def flag(holds: bool) -> str:
    return str(holds).lower()
