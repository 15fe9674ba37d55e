"""What the checker reports of PyPTO programs, beside the rules of every dialect."""

from __future__ import annotations

from tilewright.ir.rules import Rule, Severity

_ERROR, _WARNING = Severity.ERROR, Severity.WARNING
_STORE = "store into it, with `name[:] = value`, `name.move(value)` or `assemble`"
_KEEP_VALID = "pass `valid_shape` where the tensor is made"

REBOUND_OUTPUT = Rule("rebound-output", _ERROR, _STORE)
REPLACED_PARAMETER = Rule("replaced-parameter", _WARNING, f"if it is an output, {_STORE}")
LOST_VALID_SHAPE = Rule("lost-valid-shape", _ERROR, _KEEP_VALID)
MIXED_VALID_SHAPES = Rule("mixed-valid-shapes", _WARNING, _KEEP_VALID)
DROPPED_VALID_SHAPE = Rule("dropped-valid-shape", _WARNING, _KEEP_VALID)
CLIPPED_STORE = Rule(
    "clipped-store", _ERROR, "give the value a `valid_shape` that ends within the destination"
)
SLICE_OVERRUN = Rule("slice-overrun", _ERROR, "cut the value to the slice with `view`, or correct the `stop`")
SHORT_STORE = Rule("short-store", _WARNING, "widen the value with `expand_clone`, or correct the `stop`")
INDEX_RANGE = Rule("index-range", _WARNING, "leave padding out with the index's `valid_shape`, or clip it")
CAST_OVERFLOW = Rule("cast-overflow", _WARNING, "pass `satmode=SaturationMode.ON`, or clip first")

# The limits of the vendor's toolchain.
OPERAND_SHAPE = Rule("operand-shape", _WARNING, "bring the operand within the limit with `view` or `reshape`")
OPERAND_FORMAT = Rule("operand-format", _WARNING, "pass the tensor in the ND format")
OPERAND_DTYPE = Rule("operand-dtype", _WARNING, "`cast` to a dtype that the operation takes")
INDIRECT_CAST = Rule("indirect-cast", _WARNING, "cast in steps, as from FP32 to FP16 and then to INT8")
NEEDS_950 = Rule("needs-950", _WARNING, 'choose another way where `platform.npuarch` is not "DAV_3510"')
VECTOR_TILE = Rule("vector-tile", _WARNING, "call `set_vec_tile_shapes` before it, with sizes that obey this")
CUBE_TILE = Rule("cube-tile", _WARNING, "call `set_cube_tile_shapes` before it, with sizes that obey this")
TILE_CAPACITY = Rule("tile-capacity", _WARNING, "use smaller tiles")
TILE_COUNT = Rule("tile-count", _WARNING, "use larger tiles, or a `loop` over views")
SPLIT_K = Rule("split-k", _WARNING, "turn `enable_split_k` off, or apply the rest after the matmul")
TRANSPOSE_AXES = Rule(
    "transpose-axes", _WARNING, "swap other axes in several steps, or reshape to a lower rank"
)
INDEXED_AXIS = Rule("indexed-axis", _WARNING, "make the view and the tile just as long as that axis")
VIEW_CYCLE = Rule("view-cycle", _WARNING, "assemble into another tensor, or replace all of it with `move`")
INDEX_NAME = Rule("index-name", _WARNING, "give each of the loops its own `idx_name`")
LOOP_DEPENDENCE = Rule("loop-dependence", _WARNING, "pass `submit_before_loop=True` to the loop")
