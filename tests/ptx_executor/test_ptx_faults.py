"""The executor finds each kind of fault in a small kernel, and accepts the same kernel without it."""

import re
from typing import NamedTuple

import numpy as np
import pytest
from support import ptx
from support.ptx_snippets import INPUT, run_snippet

SEEDS = range(6)
THREAD = np.arange(64)
POISON = 0xFFFFFFFF


class Case(NamedTuple):
    """`body` is right and gives `want`. Each fault is an edit of it, and the kind that is reported."""

    body: str
    want: object
    faults: list[tuple[str, str, str]]
    options: tuple[tuple[str, object], ...] = ()


COPY = "mad.wide.u32 %rd1, %t, 4, %in; cp.async.ca.shared.global [%own], [%rd1], 4;"
CASES = {
    "a block's barrier": Case(
        """st.shared.u32 [%own], %t;
        bar.sync 0;
        xor.b32 %r2, %own, 128; ld.shared.u32 %r1, [%r2];
        barrier.sync 1;
        st.shared.u32 [%own], 0;""",
        THREAD ^ 32,
        [
            ("bar.sync 0;", "", "race"),
            ("bar.sync 0;", "bar.warp.sync -1;", "race"),
            ("barrier.sync 1;", "", "race"),
            ("[%own], %t", "[%smem], %t", "race"),
            ("barrier.sync 1;", "@%leading barrier.sync 1; @!%leading barrier.sync 2;", "deadlock"),
            ("barrier.sync 1;", "@%leading ret; barrier.sync 1;", "deadlock"),
            ("bar.sync 0;", "@!%first bar.sync 0; @%first ret;", "split warp"),
            ("[%r2]", "[%r2+2]", "misaligned access"),
            ("[%r2]", "[%r2+1024]", "stray access"),
        ],
    ),
    "a warp's barrier": Case(
        "st.shared.u8 [%own+1], %t; bar.warp.sync -1; xor.b32 %r2, %own, 4; ld.shared.u8 %r1, [%r2+1];",
        THREAD ^ 1,
        [
            ("bar.warp.sync -1;", "", "race"),
            ("bar.warp.sync -1;", "shfl.sync.bfly.b32 %r3, %t, 1, 31, -1;", "race"),
            ("%own, 4", "%own, 128", "race"),
        ],
    ),
    "bytes of one word": Case(
        "add.u32 %r2, %smem, %t; st.shared.u8 [%r2], %t; ld.shared.u8 %r1, [%r2];",
        THREAD,
        [("%r1, [%r2]", "%r1, [%r2+1]", "race")],
    ),
    "atomics": Case(
        """@%first st.shared.u32 [smem], 0; bar.sync 0;
        red.shared.add.u32 [smem], 1; bar.sync 1; ld.shared.u32 %r1, [smem];""",
        64,
        [("bar.sync 0;", "", "race"), ("bar.sync 1;", "", "race")],
    ),
    "a named barrier": Case(
        """@%leading st.shared.u32 [%own], %t; mov.u32 %r1, %t;
        @%leading bar.arrive 3, 64; @!%leading bar.sync 3, 64;
        @!%leading ld.shared.u32 %r1, [%own+-128];""",
        THREAD % 32,
        [
            ("bar.sync 3", "bar.arrive 3", "race"),
            ("bar.sync 3", "bar.sync 4", "deadlock"),
            ("arrive 3, 64", "arrive 3, 96", "illegal instruction"),
        ],
    ),
    "a shuffle": Case(
        """setp.lt.u32 %p1, %t, 0; @%p1 bra other;
        shfl.sync.bfly.b32 %r1, %t, 1, 31, -1; bra end;
        other: shfl.sync.bfly.b32 %r1, %t, 1, 31, -1;
        end:""",
        THREAD ^ 1,
        [("%t, 0;", "%t, 7;", "split warp"), ("@%p1 bra other", "@%first ret", "split warp")],
    ),
    "a loop": Case(
        "mov.u32 %r1, 0; again: add.u32 %r1, %r1, 2; setp.ne.u32 %p1, %r1, 8; @%p1 bra again;",
        8,
        [("%r1, 8", "%r1, 7", "deadlock"), ("bra again", "trap", "trap")],
        (("max_steps", 10_000),),
    ),
    "global memory": Case(
        "griddepcontrol.wait; mad.wide.u32 %rd1, %t, 4, %in; ld.global.u32 %r1, [%rd1+768];",
        INPUT[192:],
        [
            ("griddepcontrol.wait;", "", "early access"),
            ("griddepcontrol.wait;", "@%leading griddepcontrol.wait;", "early access"),
            ("+768", "+772", "stray access"),
            ("+768", "+766", "misaligned access"),
            ("%t, 4, %in", "%t, 4, %rd2", "misaligned access"),
            ("ld.global.u32 %r1, [%rd1+768]", "st.global.u32 [%rd1+772], 0", "stray access"),
        ],
        (("is_dependent", True),),
    ),
    "an asynchronous copy": Case(
        f"""{COPY} cp.async.commit_group; cp.async.commit_group;
        cp.async.wait_group 1; bar.sync 0;
        xor.b32 %r2, %own, 128; ld.shared.u32 %r1, [%r2];""",
        INPUT[THREAD ^ 32],
        [
            ("wait_group 1", "wait_group 2", "race"),
            ("cp.async.commit_group; cp", "cp", "race"),
            ("cp.async.wait_group 1; bar.sync 0;", "bar.sync 0; cp.async.wait_group 1;", "race"),
            ("cp.async.wait_group 1;", "st.shared.u32 [%own], 0; cp.async.wait_group 1;", "race"),
            ("cp.async.wait_group 1;", "ret;", "in flight"),
            ("[%rd1], 4", "[%rd1+1024], 4", "stray access"),
        ],
    ),
    "an mbarrier": Case(
        """@%first mbarrier.init.shared.b64 [full], 32; bar.sync 0;
        @%leading st.shared.u32 [%own], %t; @%leading mbarrier.arrive.shared.b64 _, [full];
        wait: mbarrier.try_wait.parity.shared.b64 %p1, [full], 0; @!%p1 bra wait;
        and.b32 %r2, %own, -129; ld.shared.u32 %r1, [%r2];""",
        THREAD % 32,
        [
            ("bar.sync 0;", "", "race|illegal instruction"),
            ("[full], 32", "[full], 33", "deadlock"),
            ("[full], 0", "[full], 1", "race|deadlock"),
            ("arrive.shared", "arrive.relaxed.cta.shared", "race"),
            ("bar.sync 0;", "@%first mbarrier.inval.shared.b64 [full]; bar.sync 0;", "illegal instruction"),
        ],
    ),
    "bytes that an mbarrier expects": Case(
        """@%first mbarrier.init.shared.b64 [full], 1; bar.sync 0;
        @%first mbarrier.arrive.expect_tx.shared.b64 _, [full], 256; bar.sync 0;
        mbarrier.complete_tx.shared.b64 [full], 4;
        wait: mbarrier.test_wait.parity.shared.b64 %p1, [full], 0; @!%p1 bra wait; mov.u32 %r1, 1;""",
        1,
        [("[full], 256", "[full], 260", "deadlock")],
        (("max_steps", 10_000),),
    ),
    "a cluster": Case(
        """st.shared.u32 [%own], %block;
        barrier.cluster.arrive.release; barrier.cluster.wait.acquire;
        xor.b32 %r2, %cluster_ctarank, 1; mapa.shared::cluster.u32 %r3, %own, %r2;
        ld.shared::cluster.u32 %r1, [%r3];
        barrier.cluster.arrive; barrier.cluster.wait;""",
        np.repeat([1, 0, 3, 2], 64),
        [
            (".release", ".relaxed", "race"),
            (
                "barrier.cluster.arrive.release; barrier.cluster.wait.acquire;",
                "bar.sync 0;",
                "race|stray access",
            ),
            ("barrier.cluster.arrive; barrier.cluster.wait;", "", "stray access"),
            ("ld.shared::cluster", "ld.shared", "stray access"),
            ("barrier.cluster.arrive;", "", "deadlock"),
        ],
        (("grid", 4), ("cluster", 2)),
    ),
    "ldmatrix": Case(
        "mad.lo.u32 %r2, %laneid, 16, %smem; ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r1}, [%r2];",
        POISON,
        [("%laneid, 16", "%laneid, 32", "bank conflict"), ("%laneid, 16", "%laneid, 8", "misaligned access")],
    ),
}
FAULTS = [
    pytest.param(case, *fault, id=f"{name}: {fault[0]} -> {fault[1]}")
    for name, case in CASES.items()
    for fault in case.faults
]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_right_kernel_passes_in_every_order(case):
    for seed in SEEDS:
        np.testing.assert_array_equal(run_snippet(case.body, seed=seed, **dict(case.options)), case.want)


@pytest.mark.parametrize(("case", "old", "new", "kinds"), FAULTS)
def test_a_planted_fault_is_found_in_every_order(case, old, new, kinds):
    assert case.body.count(old) == 1
    for seed in SEEDS:
        with pytest.raises(ptx.Fault) as caught:
            run_snippet(case.body.replace(old, new), seed=seed, **dict(case.options))
        assert caught.value.kind in kinds.split("|"), caught.value
        assert re.search(r"thread \d+ of block \(\d, 0, 0\) .*at line \d+ `", str(caught.value))


def test_a_race_names_both_threads_and_both_lines():
    body = "setp.eq.u32 %p1, %t, 37;\n@%first st.shared.u32 [smem+8], 1;\n@%p1 ld.shared.u32 %r1, [smem+8];"
    with pytest.raises(ptx.Fault, match="shared memory at 0x408") as caught:
        run_snippet(body)
    assert "thread 0 of block (0, 0, 0) at line 17 `@%first st.shared.u32 [smem+8], 1;`" in str(caught.value)
    assert "thread 37 of block (0, 0, 0) at line 18 `@%p1 ld.shared.u32 %r1, [smem+8];`" in str(caught.value)


@pytest.mark.parametrize(
    "body",
    [
        "",
        "ld.shared.u32 %r1, [%own]; st.shared.u32 [%own], 0;",
        ".local .b32 slot; ld.local.u32 %r1, [slot]; st.local.u32 [slot], 0;",
        "mov.u32 %r1, %r2; mov.u32 %r2, 0;",
    ],
)
def test_fresh_registers_and_memory_are_poison_in_each_block(body):
    assert set(run_snippet(body, grid=3)) == {POISON}


def test_a_load_may_reach_over_the_end_of_an_array_and_gets_poison_there():
    text = """.entry copy(.param .u64 to, .param .u64 from) {
    .reg .b64 a, b; .reg .b32 r<4>; ld.param.u64 a, [to]; ld.param.u64 b, [from];
    ld.global.v4.u32 {r0, r1, r2, r3}, [b]; st.global.v4.u32 [a], {r0, r1, r2, r3}; }"""
    copy, out, source = ptx.Module(text)["copy"], np.zeros(4, np.uint32), np.arange(4, dtype=np.uint32)
    copy(out, source[:3], block=1)
    assert out.tolist() == [0, 1, 2, POISON]
    with pytest.raises(ptx.Fault, match="stray access"):
        copy(out[:3], source, block=1)


def test_bank_conflicts_can_be_allowed():
    body = CASES["ldmatrix"].body.replace("%laneid, 16", "%laneid, 32")
    assert set(run_snippet(body, allows_bank_conflicts=True)) == {POISON}


def test_the_seed_orders_blocks_warps_and_the_threads_of_a_warp():
    def tickets(seed, **shape):
        counter = ".global .u32 counter;"
        return tuple(
            run_snippet("atom.global.add.u32 %r1, [counter], 1;", declarations=counter, seed=seed, **shape)
        )

    assert tickets(1, grid=4) == tickets(1, grid=4)
    for shape, leaders in [({"grid": 4, "block": 1}, 1), ({"block": 128}, 32), ({"block": 32}, 1)]:
        assert len({np.argmin(tickets(seed, **shape)) // leaders for seed in range(12)}) > 2


def test_a_warp_gets_only_the_registers_that_others_gave_back():
    text = """.entry trade() .maxnreg 128 {{ .reg .pred p; setp.lt.u32 p, %tid.x, 128;
    @p setmaxnreg.dec.sync.aligned.u32 40; @!p setmaxnreg.inc.sync.aligned.u32 {}; }}"""
    ptx.Module(text.format(216))["trade"](block=256)
    with pytest.raises(ptx.Fault, match=r"(?s)deadlock.*setmaxnreg"):
        ptx.Module(text.format(224))["trade"](block=256)


@pytest.mark.parametrize("options", [{"block": 1025}, {"grid": 3, "cluster": 2}])
def test_a_launch_that_a_gpu_would_refuse(options):
    with pytest.raises(ptx.Fault, match="invalid launch"):
        run_snippet("", **options)
