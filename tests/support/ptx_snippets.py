"""Small PTX kernels for the executor's own tests."""

import numpy as np

from support import ptx

# %own is the thread's word of shared memory, and %mine its word of `out`, which has a row for each block.
TEMPLATE = """.version 8.8
.target sm_90a
.address_size 64
{declarations}
.visible .entry snippet(.param .u64 out, .param .u64 in)
{{
.reg .pred %p<8>, %first, %leading;
.reg .b32 %r<16>, %t, %block, %smem, %own;
.reg .b64 %rd<8>, %out, %in, %mine;
.shared .align 128 .b8 smem[1024];
.shared .align 8 .b64 full;
ld.param.u64 %out, [out]; ld.param.u64 %in, [in];
mov.u32 %t, %tid.x; mov.u32 %block, %ctaid.x; mov.u32 %smem, smem; mad.lo.u32 %own, %t, 4, %smem;
mad.lo.u32 %r0, %block, %ntid.x, %t; mad.wide.u32 %mine, %r0, 4, %out;
setp.eq.u32 %first, %t, 0; setp.lt.u32 %leading, %t, 32;
{body}
st.global.u32 [%mine], %r1;
ret;
}}
"""
INPUT = np.arange(1000, 1256, dtype=np.uint32)


def run_snippet(body, *, declarations="", grid=1, block=64, **options):
    """Each thread's %r1."""
    kernel = ptx.Module(TEMPLATE.format(body=body, declarations=declarations))["snippet"]
    out = np.zeros(grid * block, np.uint32)
    kernel(out, INPUT, grid=grid, block=block, **options)
    return out


ELEMENTWISE = """.visible .entry elementwise({parameters}, .param .u32 count)
{{
.reg .b64 %at, %place; .reg .b32 %i, %count; .reg .pred %done; .reg .b64 x<5>;
mad.lo.u32 %i, %ctaid.x, %ntid.x, %tid.x; ld.param.u32 %count, [count];
setp.ge.u32 %done, %i, %count; @%done ret;
{loads}
{body};
ld.param.u64 %at, [array0]; mad.wide.u32 %place, %i, {size}, %at; st.global.b{bits} [%place], x0;
}}
"""


def elementwise(body, dtype, *operands):
    """`body` sets x0 from x1, x2 and so on. An opcode alone stands for the instruction on all of them."""
    if " " not in body:
        body += " " + ", ".join(f"x{n}" for n in range(len(operands) + 1))
    out = np.empty(len(operands[0]), dtype)
    loads = (
        f"ld.param.u64 %at, [array{n}]; mad.wide.u32 %place, %i, {x.itemsize}, %at; "
        f"ld.global.b{8 * x.itemsize} x{n}, [%place];"
        for n, x in enumerate(operands, 1)
    )
    parameters = ", ".join(f".param .u64 array{n}" for n in range(len(operands) + 1))
    text = ELEMENTWISE.format(
        parameters=parameters, loads="\n".join(loads), body=body, size=out.itemsize, bits=8 * out.itemsize
    )
    arrays = map(np.ascontiguousarray, operands)
    ptx.Module(text)["elementwise"](out, *arrays, out.size, grid=-(-out.size // 256), block=256)
    return out
