"""What is inferred from calls to a paged cache, in which many sizes are equal by chance."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from tests.fuzz.inputs.test_inference import inferred, ints, r
from verify import Call
from verify.fuzz.inputs.example import plain_example


def attend(q, k, v):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return torch.einsum("hqk,khd->qhd", torch.einsum("qhd,khd->hqk", q, k).softmax(-1), v)


def by_slices(q, k, v, table, lens):
    rows = zip(q, table.long(), lens.tolist(), strict=True)
    return torch.cat([attend(x[None], *(y[pages].flatten(0, 1)[:n] for y in (k, v))) for x, pages, n in rows])


def by_a_mask(q, k, v, table, lens):
    k, v = (x[table.long()].flatten(1, 2).repeat_interleave(q.shape[1] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bhd,bthd->bht", q, k).masked_fill(torch.arange(k.shape[1]) >= lens[:, None, None], -1e9)
    return torch.einsum("bht,bthd->bhd", scores.softmax(-1), v)


def roles(terms, *names):
    return [terms.operands[name].get("below") for name in names]


@pytest.mark.parametrize(("reference", "batch", "heads"), [(by_slices, 2, 4), (by_slices, 8, 8), (by_a_mask, 2, 4)])
def test_a_table_as_wide_as_there_are_heads_has_a_width_of_its_own(reference, batch, heads):
    table = torch.arange(batch * heads, dtype=torch.int32).view(batch, heads) % 5
    caches = (r(16, 16, heads // 2, 12) for _ in "kv")
    terms, _ = inferred(reference, Call(r(batch, heads, 12), *caches, table, ints(*[16 * heads - 3] * batch)))
    assert terms.signature == "m 2*n p, r s n p, r s n t, m u, m -> m 2*n t"
    assert roles(terms, "table", "lens") == ["r", "s*u+1"]


@pytest.mark.parametrize("window", [None, 40])
def test_lengths_that_fill_a_pool_of_tokens_still_end_with_their_row(window):
    def pooled(q, k, v, slots, requests, lens):
        rows = (slots[at, max(n - (window or n), 0) : n].long() for at, n in zip(requests, lens.tolist(), strict=True))
        return torch.cat([attend(x[None], k[row], v[row]) for x, row in zip(q, rows, strict=True)])

    slots = torch.arange(96, dtype=torch.int32).view(3, 32)
    terms, _ = inferred(pooled, Call(r(3, 2, 12), r(96, 2, 12), r(96, 2, 12), slots, ints(2, 0, 1), ints(32, 32, 32)))
    (pool, *_), (requests, width) = (terms.signature.split(", ")[at].split() for at in (1, 3))
    assert roles(terms, "slots", "requests", "lens") == [pool, requests, f"{width}+1"]


def test_packed_attention_varies_though_short_sequences_hide_its_queries():
    def packed(q, k, v, cu_q, cu_k):
        spans = zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True)
        return torch.cat([attend(q[a:b], k[c:d], v[c:d]) for (a, b), (c, d) in spans])

    terms, _ = inferred(packed, Call(r(48, 4, 8), r(96, 2, 8), r(96, 2, 8), ints(0, 9, 16, 48), ints(0, 9, 32, 96)))
    assert terms.signature == "m 2*n p, r n p, r n p, s, s -> m 2*n p"
    assert [terms.operands[name]["offsets"] for name in ("cu_q", "cu_k")] == ["m", "r"]


def gathered(cache, table, cu_lens):
    return torch.cat([cache[x.long()].flatten()[:n] for x, n in zip(table, cu_lens.diff().tolist(), strict=True)])


@pytest.mark.parametrize(
    ("reference", "call", "most"),
    [
        (gathered, Call(r(9, 8), ints([1, 1, 5], [2, 8, 0]), ints(0, 20, 37)), 36),
        (lambda x, i, offsets: F.embedding_bag(i, x, offsets), Call(r(9, 4), ints(*[1, 8] * 6), ints(0, 5, 7)), 6),
        (lambda x, cu_lens: x * cu_lens.diff()[:, None], Call(r(3, 8), ints(0, 4, 12, 16)), 8),
    ],
)
def test_a_running_total_that_ends_at_no_axis_still_rises_from_zero(reference, call, most):
    domain = inferred(reference, call)[1]
    *_, total = plain_example(domain, dict.fromkeys(domain.dims, 6), 0).tensors.values()
    assert total[0] == 0 and total[-1] > 0 and 0 <= total.diff().min() <= total.diff().max() <= most


def test_a_reference_that_takes_gigabytes_of_small_operands_counts_as_refusing():
    def greedy(x):
        return x + x.new_empty(2**30 if len(x) > 20 else 0)[:0].sum()  # 4 GiB, which it never touches

    assert inferred(greedy, Call(r(20)))[0].dims == {"n": {"max": 20}}


def test_an_operand_that_only_long_sequences_read_still_varies():
    def merged(parts, lse, lens):
        weights = lse.masked_fill(torch.arange(lse.shape[1]) * 128 >= lens[:, None], -torch.inf).softmax(-1)
        return (weights[..., None] * parts).sum(1)

    assert inferred(merged, Call(r(4, 3, 8), r(4, 3), ints(100, 7, 300, 64)))[0].signature == "m n k, m n, m -> m k"
