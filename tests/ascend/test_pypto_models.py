"""Model-sized PyPTO kernels, compiled, against PyTorch. Each is compiled once for all its dynamic sizes."""

from dataclasses import dataclass, field

import pytest
import torch
from support.pypto_kernels import Fixed, Rows, assert_same, integers, jit, random, shuffled
from torch.testing import assert_close

from tilewright.ascend import pypto
from tilewright.ascend.pypto import DT_BF16, DT_FP16, DT_FP32, DT_INT8, DT_INT32, DYNAMIC, STATIC

Pages = pypto.Tensor([DYNAMIC, STATIC, STATIC, STATIC], DT_BF16)
Table = pypto.Tensor([DYNAMIC, DYNAMIC], DT_INT32)
bf16 = torch.bfloat16


@dataclass
class Tiles:
    rows: int = 8
    cube: list = field(default_factory=lambda: [[16, 16], [64, 128], [64, 64]])
    dtype: pypto.DataType = DT_BF16


def attend(query, keys, values, scale, state, step, tiles):
    output, total, top = state
    pypto.set_cube_tile_shapes(*tiles.cube)
    scores = pypto.mul(pypto.matmul(query, keys, DT_FP32, b_trans=True), scale)
    own_top = pypto.amax(scores, -1, keepdim=True)
    if pypto.is_loop_begin(step):
        weights = pypto.exp(scores - own_top)
        output[:] = pypto.matmul(pypto.cast(weights, tiles.dtype), values, DT_FP32)
        total[:] = pypto.sum(weights, -1, keepdim=True)
        top[:] = own_top
    else:
        new_top = pypto.maximum(top, own_top)
        weights, decay = pypto.exp(scores - new_top), pypto.exp(top - new_top)
        output[:] = output * decay + pypto.matmul(pypto.cast(weights, tiles.dtype), values, DT_FP32)
        total[:] = total * decay + pypto.sum(weights, -1, keepdim=True)
        top[:] = new_top


@jit
def paged_attention(q: Rows, k_cache: Pages, v_cache: Pages, table: Table, lengths: Rows, out: Rows, tiles):
    batch, heads, width = q.shape
    pages, page, kv_heads, _ = k_cache.shape
    group = heads // kv_heads
    q_rows = pypto.reshape(q, [batch * heads, width], inplace=True)
    k_rows = pypto.reshape(k_cache, [pages * page, kv_heads * width], inplace=True)
    v_rows = pypto.reshape(v_cache, [pages * page, kv_heads * width], inplace=True)
    for b in pypto.loop(batch, name="batch", idx_name="b"):
        length = lengths[b]
        length.as_variable()
        for head in pypto.loop(kv_heads):
            state = [pypto.tensor([group, n], DT_FP32, "state") for n in (width, 1, 1)]
            for step in pypto.loop(0, (length + page - 1) // page, 1, unroll_list=[4, 1]):
                query = pypto.view(q_rows, [group, width], [b * heads + head * group, 0])
                at = [table[b, step].max(0) * page, head * width]
                valid = [(length - step * page).min(page), width]
                keys = pypto.view(k_rows, [page, width], at, valid_shape=valid)
                values = pypto.view(v_rows, [page, width], at, valid_shape=valid)
                attend(query, keys, values, width**-0.5, state, step, tiles)
                if pypto.is_loop_end(step):
                    result = pypto.cast(pypto.div(state[0], state[1]), tiles.dtype)
                    pypto.assemble(result.reshape([1, group, width]), [b, head * group, 0], out)


def test_paged_decode_attention():
    for lengths in ([200, 0, 1, 64, 65], [3], [130] * 19):
        batch, most = len(lengths), -(-max(lengths) // 64)
        q, table = random(batch, 16, 128, dtype=bf16), shuffled(batch * most).view(batch, most)
        k, v = (random(batch * most, 64, 2, 128, dtype=bf16, seed=seed) for seed in (1, 2))
        out = torch.full_like(q, 7)
        expected = out.float()
        for b, length in enumerate(lengths):
            if length:
                own = [x[table[b].long()].flatten(0, 1)[:length].repeat_interleave(8, 1) for x in (k, v)]
                weights = (torch.einsum("hd,shd->hs", q[b].float(), own[0].float()) * 128**-0.5).softmax(-1)
                expected[b] = torch.einsum("hs,shd->hd", weights, own[1].float())
        paged_attention(q, k, v, table, torch.tensor(lengths, dtype=torch.int32), out, Tiles())
        assert_close(out.float(), expected, rtol=1e-2, atol=1e-2)
    assert paged_attention._compilations == 1


def quantised(x):
    scale = pypto.div(pypto.amax(pypto.abs(x), -1, True), 127.0)
    whole = pypto.cast(x / scale, DT_INT32, pypto.CastMode.CAST_RINT)
    half = pypto.cast(whole, DT_FP16, pypto.CastMode.CAST_ROUND)
    return pypto.cast(half, DT_INT8, pypto.CastMode.CAST_TRUNC, satmode=pypto.SaturationMode.ON), scale


def quantised_linear(x, weight, weight_scale):
    x_int8, scale = quantised(x)
    columns = pypto.reshape(weight_scale, [1, weight.shape[1]], inplace=True)
    return pypto.cast(pypto.matmul(x_int8, weight, DT_INT32), DT_FP32) * scale * columns


@jit
def feed_forward(x: Rows, up: Fixed, up_scale: Fixed, down: Fixed, down_scale: Fixed, out: Rows):
    hidden = down.shape[0]
    for row, count in pypto.loop_unroll(x.shape[0], unroll_list=[16, 4], name="tokens"):
        both = quantised_linear(x[row : row + count, :].cast(DT_FP32), up, up_scale)
        gate, value = both[:, :hidden], both[:, hidden:]
        activated = gate / (pypto.exp(gate * -1.0) + 1.0) * value
        out[row:, :] = pypto.cast(quantised_linear(activated, down, down_scale), x.dtype)


def test_int8_swiglu_feed_forward():
    def linear(x, weight, weight_scale):
        scale = x.abs().amax(-1, keepdim=True) / 127
        return ((x / scale).round().double() @ weight.double()).float() * scale * weight_scale

    up, down = (
        integers(-127, 128, 512, 768, dtype=torch.int8),
        integers(-127, 128, 384, 512, dtype=torch.int8),
    )
    up_scale, down_scale = random(768).abs() / 2000, random(512).abs() / 1000
    for tokens in (23, 1, 3, 300):
        x = random(tokens, 512, dtype=bf16)
        out = torch.empty_like(x)
        feed_forward(x, up, up_scale, down, down_scale, out)
        gate, value = linear(x.float(), up, up_scale).chunk(2, -1)
        expected = linear(torch.nn.functional.silu(gate) * value, down, down_scale)
        assert_close(out.float(), expected, rtol=1e-2, atol=1e-2)
    assert feed_forward._compilations == 1


@jit
def select_experts(logits: Rows, bias: Fixed, weights: Rows, ids: Rows, groups, kept_groups, tiles):
    tokens, experts = logits.shape
    tile, each, k = tiles.rows, experts // groups, ids.shape[1]
    for block in pypto.loop(pypto.ceildiv(tokens, tile)):
        rows = pypto.min(tokens - block * tile, tile)
        scores = pypto.view(logits, [tile, experts], [block * tile, 0], valid_shape=[rows, experts]).sigmoid()
        biased = scores + pypto.unsqueeze(bias, 0)
        grouped = pypto.reshape(biased, [tile, groups, each], valid_shape=[rows, groups, each])
        _, best = pypto.topk(pypto.sum(pypto.topk(grouped, 2, -1, True)[0], -1), kept_groups)
        mask = pypto.scatter_(
            pypto.full([tile, groups], 0, DT_FP32, valid_shape=[rows, groups]), 1, best, 1.0
        )
        mask = pypto.expand_clone(mask.unsqueeze(-1), grouped.shape, valid_shape=grouped.valid_shape)
        dropped = pypto.logical_not(mask.reshape([tile, experts], valid_shape=[rows, experts]))
        _, chosen = pypto.topk(pypto.where(dropped, 0.0, biased), k, dim=-1)
        taken = pypto.gather(scores, 1, chosen)
        weights[block * tile :, 0:] = taken / pypto.sum(taken, -1, True)
        ids[block * tile :, 0:] = chosen


def test_top_k_expert_selection():
    bias = random(160).abs() / 10
    for tokens in (21, 1, 8, 1000):
        logits, weights = random(tokens, 160), torch.empty(tokens, 8)
        ids = torch.empty(tokens, 8, dtype=torch.int32)
        select_experts(logits, bias, weights, ids, groups=8, kept_groups=3, tiles=Tiles())
        biased = (logits.sigmoid() + bias).view(tokens, 8, 20)
        mask = torch.zeros(tokens, 8).scatter(1, biased.topk(2)[0].sum(-1).topk(3)[1], 1)
        chosen = (biased * mask[..., None]).flatten(1).topk(8)[1]
        taken = logits.sigmoid().gather(1, chosen)
        assert_same(ids, chosen.int())
        assert_close(weights, taken / taken.sum(-1, keepdim=True))
    assert select_experts._compilations == 1


def normalised(x, gain):
    wide = pypto.cast(x, DT_FP32)
    mean = pypto.sum(wide * wide * (1.0 / x.shape[-1]), -1, keepdim=True)
    return wide / pypto.sqrt(mean + 1e-6) * pypto.cast(pypto.reshape(gain, [1, 1, -1]), DT_FP32)


def rotated(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + pypto.concat([-x[..., half:], x[..., :half]], -1) * sin


@jit
def norm_rope_cache(
    qk: Rows, gain: Fixed, cos: Rows, sin: Rows, slots: Rows, cache: Pages, q_out: Rows, cache_out: Pages
):
    tokens, heads, width = q_out.shape
    cache_rows = pypto.reshape(cache, [cache.shape[0] * cache.shape[1], width], inplace=True)
    slot_column = pypto.reshape(slots, [tokens, 1], inplace=True)
    for block in pypto.loop((tokens + 3) / 4, parallel=True):
        at, rows = block * 4, min(tokens - block * 4, 4)
        x = pypto.view(qk, [4, qk.shape[1]], [at, 0], valid_shape=[rows, qk.shape[1]])
        x = pypto.reshape(x, [4, heads + 1, width], valid_shape=[rows, heads + 1, width])
        angles = [pypto.view(t, [4, width], [at, 0]).unsqueeze(1) for t in (cos, sin)]
        x = pypto.cast(rotated(normalised(x, gain), *angles), DT_BF16)
        q_out[at:] = x[:, :heads]
        index = pypto.view(slot_column, [4, 1], [at, 0])
        cache_out.move(pypto.scatter_update(cache_rows, -2, index, x[:, heads]))


@pytest.mark.parametrize("is_one_memory", [True, False])
def test_rms_norm_and_rope_with_a_cache_update(is_one_memory):
    gain, before = random(128, dtype=bf16), norm_rope_cache._compilations
    for tokens, pages in ((6, 3), (1, 1), (130, 20)):
        qk, angles = random(tokens, 9 * 128, dtype=bf16), random(tokens, 128)
        cache, slots = random(pages, 16, 1, 128, dtype=bf16), shuffled(pages * 16, torch.int64)[:tokens]
        x = torch.nn.functional.rms_norm(qk.float().view(tokens, 9, 128), (128,), gain.float(), 1e-6)
        x = x * angles.cos()[:, None] + torch.cat([-x[..., 64:], x[..., :64]], -1) * angles.sin()[:, None]
        expected = cache.flatten(0, 2).index_put((slots,), x[:, 8].to(bf16)).view_as(cache)
        q, cache_out = torch.empty(tokens, 8, 128, dtype=bf16), cache if is_one_memory else cache.clone()
        norm_rope_cache(qk, gain, angles.cos(), angles.sin(), slots, cache, q, cache_out)
        assert_close(q, x[:, :8].to(bf16))
        assert_close(cache, expected)
        assert_close(cache_out, expected)
    assert norm_rope_cache._compilations == before + 1


@jit
def chunk_scan(q: Rows, k: Rows, v: Rows, gates: Rows, starts: Rows, states: Rows, out: Rows, chunk=32):
    _, heads, width = q.shape
    for b in pypto.loop(starts.shape[0] - 1):
        first, length = starts[b], starts[b + 1] - starts[b]
        for head in pypto.loop(heads):
            state = states[b, head]
            for at in pypto.loop(0, length, chunk):
                rows = (length - at).min(chunk)

                def piece(x, columns, at=at, first=first, head=head, rows=rows):
                    seen = x.view([chunk, 1, columns], [first + at, head, 0], valid_shape=[rows, 1, columns])
                    return pypto.fillpad(seen.reshape([chunk, columns], valid_shape=[rows, columns]))

                queries, keys, values = (piece(x, width) for x in (q, k, v))
                lower = pypto.tril(pypto.ones(chunk, chunk))
                summed = lower @ piece(gates, 1)
                decay = pypto.exp((summed - summed.transpose(0, 1)) * lower) * lower
                inside = (pypto.matmul(queries, keys, DT_FP32, b_trans=True) * decay) @ values
                result = inside + (queries * summed.exp()) @ state
                last = summed[chunk - 1 : chunk, :]
                update = pypto.matmul(keys * (last - summed).exp(), values, DT_FP32, a_trans=True)
                state[:] = state * last.exp() + update
                out[first + at :, head] = result.view([chunk, width], [0, 0], valid_shape=[rows, width])
            states[b, head] = state


def test_recurrent_chunk_scan():
    for starts in ([0, 70, 70, 71, 135], [0, 1]):
        q, k, v = (random(starts[-1], 4, 64, seed=seed) / 4 for seed in range(3))
        gates, states = -random(starts[-1], 4, 1).abs() / 8, random(len(starts) - 1, 4, 64, 64)
        expected_states, expected, out = states.clone(), torch.empty_like(q), torch.empty_like(q)
        for b, state in enumerate(expected_states):
            for t in range(starts[b], starts[b + 1]):
                state.mul_(gates[t, :, None].exp()).add_(k[t, :, :, None] * v[t, :, None])
                expected[t] = (q[t, :, None] @ state)[:, 0]
        chunk_scan(q, k, v, gates, torch.tensor(starts, dtype=torch.int32), states, out)
        assert_close(out, expected, rtol=1e-4, atol=1e-4)
        assert_close(states, expected_states, rtol=1e-4, atol=1e-4)
    assert chunk_scan._compilations == 1


@jit
def sparse_attention(q: Rows, cache: Rows, chosen: Rows, table: Table, counts: Rows, out: Rows, page):
    most, width = chosen.shape[1], q.shape[2]
    for b in pypto.loop(q.shape[0]):
        positions = pypto.view(chosen, [1, most], [b, 0], valid_shape=[1, counts[b]])
        pages = pypto.view(table, [1, 4096], [b, 0])
        keys = pypto.experimental.gather_in_l1(cache, positions, pages, page, width, True, True)
        values = pypto.experimental.gather_in_ub(cache, positions, pages, page, -2)[:, : out.shape[2]]
        weights = pypto.softmax(pypto.matmul(q[b], keys, DT_FP32, b_trans=True) * 0.1, -1)
        out[b] = pypto.matmul(weights, values, DT_FP32)


def test_sparse_attention():
    for counts in ([48, 5, 1], [17]):
        batch = len(counts)
        q, cache, table = random(batch, 8, 96), random(batch * 128, 96), shuffled(batch * 8).view(batch, 8)
        chosen, out = integers(0, 128, batch, 48), torch.empty(batch, 8, 64)
        sparse_attention(q, cache, chosen, table, torch.tensor(counts, dtype=torch.int32), out, 16)
        for b, count in enumerate(counts):
            keys = cache.view(-1, 16, 96)[table[b].long()].flatten(0, 1)[chosen[b, :count].long()]
            assert_close(out[b], (q[b] @ keys.T * 0.1).softmax(-1) @ keys[:, :64], rtol=1e-4, atol=1e-4)
    assert sparse_attention._compilations == 1


@jit
def expert_products(x: Rows, weights: Fixed, counts: Fixed, out: Rows):
    experts, depth, width = weights.shape
    stacked, first = pypto.reshape(weights, [experts * depth, width], inplace=True), 0
    for expert in pypto.loop(experts):
        for at in pypto.loop(0, counts[expert], 16):
            tile = pypto.view(x, [16, depth], [first + at, 0], valid_shape=[counts[expert] - at, depth])
            product = pypto.matmul(tile, stacked[expert * depth : (expert + 1) * depth], DT_FP32)
            pypto.assemble(pypto.relu(product), [first + at, 0], out)
        first += counts[expert]


def test_products_for_each_expert():
    weights = random(4, 128, 96)
    for counts in ([20, 0, 33, 1], [0, 0, 1, 0]):
        x, out = random(sum(counts), 128), torch.empty(sum(counts), 96)
        expert_products(x, weights, torch.tensor(counts), out)
        expected = torch.cat([own @ weight for own, weight in zip(x.split(counts), weights, strict=True)])
        assert_close(out, expected.relu(), rtol=1e-4, atol=1e-4)
    assert expert_products._compilations == 1


Heads = pypto.Tensor([DYNAMIC, DYNAMIC, STATIC], DT_FP32)


@jit
def flash_attention(q: Heads, k: Heads, v: Heads, out: Heads):
    width = q.shape[2]
    for head in pypto.loop(q.shape[0]):
        for row in pypto.loop(0, q.shape[1], 32):
            top, total = pypto.full([32, 1], -1e30, DT_FP32), pypto.zeros(32, 1)
            result = pypto.zeros([32, width])
            for column in pypto.loop(0, k.shape[1], 64):
                scores = pypto.matmul(
                    q[head, row : row + 32], k[head, column : column + 64], DT_FP32, b_trans=True
                )
                new_top = pypto.maximum(top, scores.amax(1, True))
                weights, decay, top = (scores - new_top).exp(), (top - new_top).exp(), new_top
                total = total * decay + weights.sum(1, True)
                result = result * decay + weights @ v[head, column : column + 64]
            out[head, row:] = result / total


def test_flash_attention_that_rebinds():
    for heads, rows, columns in ((3, 70, 150), (1, 1, 1), (2, 32, 5)):
        q, k, v = random(heads, rows, 64) / 8, random(heads, columns, 64), random(heads, columns, 64, seed=1)
        out = torch.empty_like(q)
        flash_attention(q, k, v, out)
        assert_close(out, (q @ k.mT).softmax(-1) @ v, rtol=1e-4, atol=1e-4)
    assert flash_attention._compilations == 1
