"""What is inferred from an example call, and that the printed contract says the same."""

from itertools import pairwise, permutations

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import verify
from tests.fuzz.helpers import check, kinds, left_out, replay
from tests.fuzz.twins import small
from verify import Call, Dim, Operand
from verify.fuzz.inputs.declared import domains_of
from verify.fuzz.inputs.example import draw_argument, plain_example
from verify.fuzz.inputs.layouts import Layout
from verify.fuzz.inputs.shapes import smallest_sizes
from verify.fuzz.inputs.stating import terms_of
from verify.fuzz.inputs.values import Fill
from verify.fuzz.model.contract import make_contract

RANDOM = torch.Generator().manual_seed(0)


def r(*shape):
    return torch.randn(shape, generator=RANDOM)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def pasted(text):
    return eval(f"dict({text})", {"verify": verify, "torch": torch})


def inferred(reference, *calls, **options):
    """The terms and the first domain, after a check that the terms as text give the same again."""

    def read(**more):
        contract = make_contract(reference, reference, **{"signature": None, "like": list(calls)} | options | more)
        domains = domains_of(contract)
        return terms_of(contract, domains), domains[0]

    terms, domain = read()
    same = read(**pasted(terms.text()))[1]
    assert (same.signature, same.dims, same.sized) == (domain.signature, domain.dims, domain.sized)
    ours, theirs = (plain_example(each, smallest_sizes(domain, 6), 0).tensors for each in (domain, same))
    assert same.dtypes == domain.dtypes and all(torch.equal(ours[name], theirs[name]) for name in ours)
    return terms, domain


def attention(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def causal(q, k, v):
    return (q @ k.mT).tril() @ v


def in_blocks(x, scales):
    return x * scales.repeat_interleave(16, 0).repeat_interleave(16, 1)[: len(x), : x.shape[1]]


def in_bits(x, scales):
    return x * scales.repeat_interleave(32, 1)[:, : x.shape[1]]


def grouped(q, k):
    return q * k.repeat_interleave(q.shape[1] // k.shape[1], 1)


@pytest.mark.parametrize(
    ("reference", "call", "signature", "dims"),
    [
        (lambda a, b: a @ b, Call(r(8, 8), r(8, 8)), "m n, n k -> m k", {}),
        (attention, Call(r(8, 8), r(8, 8), r(8, 8)), "m n, p n, p r -> m r", {}),
        (causal, Call(r(8, 4), r(8, 4), r(8, 6)), "m n, m n, m p -> m p", {}),
        (lambda a, b: a + b, Call(r(8, 8), r(8, 8)), "m n, m n -> m n", {}),
        (lambda a, b: a + b, Call(r(4, 8), r(1, 8)), "m n, 1 n -> m n", {}),
        (lambda x: x.sum(1), Call(r(1, 8)), "m n -> m", {}),
        (lambda a, b: sum(x * y for x, y in zip(a, b, strict=False)), Call(r(4, 8), r(4, 8)), "m n, m n -> n", {}),
        (lambda x, w: F.glu(x) * w, Call(r(3, 16), r(8)), "m 2*n, n -> m n", {}),
        (lambda a, b, w: torch.cat([a, b]) * w, Call(r(6), r(10), r(16)), "m, n, m+n -> m+n", {}),
        (grouped, Call(r(2, 8), r(2, 2)), "m 4*n, m n -> m 4*n", {}),
        (lambda x, w: x * w[0] + w[1], Call(r(5, 8), r(2, 8)), "m n, 2 n -> m n", {}),
        (lambda x: x.view(len(x), -1, 32).sum(2), Call(r(3, 64)), "m n -> m n//32", {"n": {"multiple_of": 32}}),
        (lambda x, k: x.topk(k).values, Call(r(8, 20), 8), "m n -> m 8", {"n": {"min": 8}}),
        (lambda x, table: x * table[: len(x)], Call(r(10, 4), r(333, 4)), "m n, k n -> m n", {"k": {"min": "m"}}),
        (in_blocks, Call(r(32, 40), r(2, 3)), "m n, (m+15)//16 (n+15)//16 -> m n", {}),
        (lambda a, b: (a.exp(), b.sin()), Call(r(4, 8), r(4, 8)), "m n, m n -> m n, m n", {}),
        (lambda a, b: a[:, None] * b, Call(r(8), r(8)), "m, n -> m n", {}),
        (lambda xs: [x.exp() for x in xs], Call([r(8), r(8)]), "m, n -> m, n", {}),
        (lambda *xs: sum(xs), Call(*(r(2, 5, 2) for _ in range(6))), ", ".join(["m n k"] * 6) + " -> m n k", {}),
        (in_bits, Call(r(4, 128), r(4, 4)), "m n, m (n+31)//32 -> m n", {}),
        (torch.nn.Linear(8, 3), Call(r(8, 8)), "n 8 -> n 3", {}),
        (lambda xs, *, by: sum(xs) * by["w"], Call([r(4, 8), r(4, 8)], by={"w": r(8)}), "m n, m n, n -> m n", {}),
    ],
)
def test_dimensions(reference, call, signature, dims):
    terms, domain = inferred(reference, call)
    assert (terms.signature, {name: x for name, x in terms.dims.items() if x}) == (signature, dims)
    assert domain.inferred


def test_a_second_call_settles_what_the_reference_cannot():
    def shorter(a, b):
        return a[: min(len(a), len(b))] * b[: min(len(a), len(b))].sum()

    assert len(inferred(shorter, Call(r(6), r(6)))[1].dims) == 1
    mixed = [Call(r(1, 8), r(1, 8)), Call(r(3, 8), r(3, 8))]
    assert inferred(lambda a, b: a + b, *mixed)[0].signature == "m n, m n -> m n"


def test_calls_of_different_forms_each_take_the_dimensions_that_they_have():
    like, dims = [Call(r(4, 6)), Call(r(6))], {"m": Dim(max=9)}
    matrix, vector = domains_of(make_contract(torch.neg, torch.neg, None, like=like, dims=dims))
    assert (matrix.dims, vector.dims) == (dims | {"n": Dim()}, {"n": Dim()})
    with pytest.raises(verify.UsageError, match="the dimensions are: m, n"):
        domains_of(make_contract(torch.neg, torch.neg, None, like=like, dims={"z": Dim()}))


def test_the_size_of_a_group_is_no_count_of_elements():
    def reference(x, scales, group_size):
        return x * scales[torch.arange(len(x)) // group_size]

    assert not inferred(reference, Call(r(64, 16), r(2, 16), 32))[1].sized


def test_integers_follow_the_sizes_that_they_equal():
    def reference(x, shape, count, dim, block):
        return F.layer_norm(x, shape).softmax(dim)

    domain = inferred(reference, Call(r(2, 4, 16), (16,), 128, 2, 16))[1]
    example = plain_example(domain, {"m": 3, "n": 5, "k": 7}, 0)
    assert example.call(example.tensors).args[1:] == ((7,), 105, 2, 16)


def store(cache, slots, x):
    cache[slots.long()] = x


def paged(cache, table, lens):
    return torch.stack([cache[pages.long()].flatten()[:n].sum() for pages, n in zip(table, lens.tolist(), strict=True)])


def summed(x, rows, count):
    return x.new_zeros(count, x.shape[1]).index_add(0, rows, x)


def first_blocks(x, lens):
    return torch.stack([row[: -(-n // 16)].sum() for row, n in zip(x, lens.tolist(), strict=True)])


def packed(x, cuts):
    return torch.stack([part.sum(0) for part in x.split(cuts.diff().tolist())])


@pytest.mark.parametrize(
    ("reference", "call", "roles"),
    [
        (lambda x, i: F.cross_entropy(x, i.long()), Call(r(3, 9), ints(4, -100, 0)), {"below": "n", "also": [-100]}),
        (lambda x, i: x[i.long()], Call(r(90, 4), ints(4, 1, 70)), {"below": "m"}),
        (store, Call(r(90), ints(4, 1, 70), r(3)), {"below": "m", "unique": True}),
        (packed, Call(r(9, 4), ints(0, 2, 9)), {"offsets": "m"}),
        (paged, Call(r(9, 4), ints([1, 1, 5], [2, 8, 0]), ints(11, 3)), {"min": 1, "below": "n*p+1"}),
        (first_blocks, Call(r(2, 5), ints(70, 20)), {"min": 1, "below": "16*n+1"}),
        (summed, Call(r(3, 16), ints(6, 0, 6), 7), {"below": 7}),
        (lambda x, i: x[i.argsort()], Call(r(5, 2), ints(3, 0, 4, 1, 2)), {"below": "m", "unique": True}),
        (
            lambda x, i: x * (i & 1),
            Call(r(64), torch.arange(-32, 32).int() * 2**26 + 5),
            {"min": -(2**31), "max": 2**31 - 1},
        ),
        (lambda x, i: x * i, Call(r(4), ints(-3, 7, -2, 0)), {"min": -3, "max": 7}),
    ],
)
def test_integer_tensors_keep_their_roles(reference, call, roles):
    *_, last = inferred(reference, call)[0].operands.values()
    assert {term: value for term, value in last.items() if term != "dtype"} == roles


def test_a_top_k_names_no_expert_twice_though_the_reference_passes_over_unknown_ones():
    def reference(experts, topk_ids):
        return sum((topk_ids == at).sum(1, keepdim=True) * row for at, row in enumerate(experts))

    domain = inferred(reference, Call(r(8, 16), r(20, 8).topk(3).indices))[1]
    chosen = plain_example(domain, dict.fromkeys(domain.dims, 9), 0).tensors["topk_ids"]
    assert chosen.shape == (9, 9) and chosen.sort().values.diff().all()


WAYS = {
    "offsets": lambda edges: edges,
    "starts": lambda edges: edges[:-1],
    "ends": lambda edges: edges[1:],
    "lens": lambda edges: edges.diff(),
}


@pytest.mark.parametrize("ways", [x for x in permutations(WAYS, 2) if "lens" in x] + [("starts", "ends")])
def test_two_vectors_that_say_one_cut_go_on_agreeing(ways):
    def edges_of(a, b):
        given = dict(zip(ways, (a, b), strict=True))
        return F.pad(given["lens"].cumsum(0) if "lens" in given else given["ends"], (1, 0))

    def reference(x, a, b, max_len):
        return torch.cat([x[:, start:end].cumsum(1) for start, end in pairwise(edges_of(a, b).tolist())], 1)

    domain = inferred(reference, Call(r(4, 30), *(WAYS[way](ints(0, 7, 9, 30)) for way in ways), 21))[1]
    for seed in range(3):
        example = plain_example(domain, smallest_sizes(domain, 11 + seed), seed)
        x, a, b, longest = example.call(example.tensors).args
        edges = edges_of(a, b)
        assert [a.tolist(), b.tolist()] == [WAYS[way](edges).tolist() for way in ways]
        assert edges[-1] == x.shape[1] == 11 + seed and 0 <= edges.diff().min() < edges.diff().max() == longest


def test_starts_and_lengths_stay_if_no_axis_ends_with_them():
    def reference(x, starts, lens):
        return torch.stack([x[at : at + n].sum() for at, n in zip(starts.tolist(), lens.tolist(), strict=True)])

    domain = inferred(reference, Call(r(50), ints(0, 7, 9), ints(7, 2, 21)))[1]
    assert "lens follows from starts" in domain.why_fixed and domain.is_kept("lens") and domain.is_kept("starts")


def calls(reference, call, size=13):
    domain = inferred(reference, call)[1]
    examples = (plain_example(domain, smallest_sizes(domain, size + seed), seed) for seed in range(3))
    return [example.call(example.tensors).args for example in examples]


def test_keys_are_never_fewer_than_new_tokens_nor_more_than_the_cache_holds():
    def reference(q, k, cuts, kv_lens):
        parts = zip(q.split(cuts.diff().tolist()), k, kv_lens.tolist(), strict=False)
        return torch.cat([x * keys[:n].sum() * n for x, keys, n in parts])

    for _, k, cuts, lens in calls(reference, Call(r(30), r(4, 60), ints(0, 10, 13, 25, 30), ints(40, 3, 20, 55))):
        assert k.shape[1] != 60 and (cuts.diff() <= lens).all() and lens.max() <= k.shape[1]


def test_indices_keep_what_they_have_to_do_with_each_other():
    order = ints(3, 0, 4, 1, 2).long()
    for _, there, back in calls(lambda x, a, b: x[a].cumsum(0)[b], Call(r(5), order, order.argsort())):
        assert len(there) > 5 and torch.equal(there[back], torch.arange(len(there)))
    routed = Call(r(6, 3), r(6, 8).topk(3).indices, 8)
    for _, chosen, _ in calls(lambda p, ids, n: p.new_zeros(len(p), n).scatter(1, ids, p), routed, 4):
        assert chosen.sort().values.diff().all() and 0 <= chosen.min() < chosen.max() < 8


def test_a_bound_that_the_reference_has_built_in_keeps_the_shapes():
    def reference(cache, slots, x):
        cache[slots // 16, slots % 16] = x

    domain = inferred(reference, Call(r(20, 16), ints(3, 40, 250).long(), r(3)))[1]
    assert "the bound of slots" in domain.why_fixed and domain.is_kept("slots")


def test_strides_halves_and_ratios_are_told_from_sizes():
    def reference(x, y, stride, half, kv_groups):
        return x * y.repeat_interleave(x.shape[2] // y.shape[2], 2)

    for x, _, stride, half, groups in calls(reference, Call(r(4, 10, 48), r(4, 10, 12), 480, 24, 4)):
        assert (stride, half, groups) == (x.stride(0), x.shape[2] // 2, 4) and len(x) != 4


def test_a_statistic_that_only_the_function_reads_keeps_the_values():
    def reference(x, mean):
        return x - x.mean(-1, keepdim=True)

    x = r(4, 6)
    options = {"like": [Call(x, x.mean(-1, keepdim=True))], "examples": 6, "gradients": False}
    result = check(lambda x, mean: small.affine(x - mean), reference, **options)
    assert result.passed and "only the function reads mean" in left_out(result)
    unread = make_contract(lambda x, out: out.copy_(reference(x, out)), reference, None, like=[Call(x, r(4, 6))])
    assert not domains_of(unread)[0].why_fixed


def test_an_integer_that_sums_some_lengths_goes_on_doing_so():
    domain = inferred(lambda lens, total: torch.repeat_interleave(lens), Call(ints(9, 3, 20), 32))[1]
    example = plain_example(domain, {"n": 7}, 0)
    lens, total = example.call(example.tensors).args
    assert lens.sum() == total != 32


def test_lengths_that_add_up_to_a_size_still_do():
    domain = inferred(lambda x, counts: packed(x, F.pad(counts.cumsum(0), (1, 0))), Call(r(9, 4), ints(2, 0, 7)))[1]
    tensors = plain_example(domain, smallest_sizes(domain, 40), 0).tensors
    assert tensors["counts"].sum() == len(tensors["x"]) == 40 and tensors["counts"].min() >= 0


@pytest.mark.parametrize(
    ("use", "sample", "terms"),
    [
        (torch.neg, r(4, 8), None),
        (torch.neg, torch.ones(4, 8), None),
        (torch.sqrt, torch.zeros(4, 8), {"min": 0}),
        (torch.neg, r(4, 8).sigmoid(), {"min": 0, "max": 1}),
        (torch.log, r(4, 8).sigmoid() + 1, {"min": 1e-3, "max": 10}),
        (torch.exp, -r(4, 8).abs() - 1, {"min": -10, "max": 0}),
        (torch.acos, r(4, 8).tanh(), {"min": -1, "max": 1}),
        (torch.neg, r(4, 8).softmax(-1), {"finite": True, "prepare": "lambda x: x.softmax(-1)"}),
        (torch.neg, r(4, 8).log_softmax(-1), {"finite": True, "prepare": "lambda x: x.log_softmax(-1)"}),
    ],
)
def test_floats_keep_what_their_samples_suggest(use, sample, terms):
    assert inferred(lambda x, y: x * use(y), Call(r(4, 8), sample))[0].operands.get("y") == terms


def test_dtypes_are_those_that_the_reference_takes():
    w = r(8, 8)
    assert inferred(lambda x: x @ w, Call(r(4, 8)))[1].dtypes == ("float32",)
    domain = inferred(lambda x, scale: x * scale, Call(r(4, 8).half(), r(8)))[1]
    assert domain.dtypes == ("float16", "float32", "bfloat16") and domain.operands["scale"].dtype == ("float32",)


def test_keep_and_declarations_override():
    def reference(x, w):
        return x * w

    call = Call(r(8, 8), r(8).abs())
    terms, domain = inferred(reference, call, keep=["w", "layouts", "dtypes"])
    assert terms.signature == "n 8, 8 -> n 8" and domain.is_kept("w")
    assert (domain.dtypes, domain.layouts("x")) == (("float32",), ["contiguous"])
    domain = inferred(reference, call, dims={"n": Dim(max=9)}, operands={"w": Operand()}, dtypes=["float16"])[1]
    assert (domain.dims["n"].max, domain.operands["w"].min, domain.dtypes) == (9, None, ("float16",))
    assert not inferred(reference, call, signature="n n, n -> n n")[1].inferred
    linear = inferred(torch.nn.Linear(8, 3), Call(r(2, 8)), keep=["bias"])[1]
    assert linear.is_kept("bias") and not linear.is_kept("weight")


def test_the_reference_never_sees_a_large_call_whole():
    seen = []

    def reference(x, w):
        seen.append(x.numel() + w.numel())
        return x @ w.T

    assert inferred(reference, Call(torch.zeros(2048, 1024), torch.zeros(3000, 1024)))[0].signature == "m n, k n -> m k"
    assert max(seen) < 10_000


def test_a_table_that_only_the_function_uses_keeps_the_shapes():
    like = [Call(r(4, 6), ints(3, 1, 2))]
    result = check(lambda x, plan: small.affine(x), lambda x, plan: x * 1, like=like, examples=2)
    assert result.passed and "shapes were not varied: the reference does not use plan" in left_out(result)


@triton.jit
def _double(x, out, n):
    at = tl.program_id(0).to(tl.int64) * 64 + tl.arange(0, 64)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)


def drops_the_tail(x, n):
    out = torch.zeros_like(x, memory_format=torch.contiguous_format)
    _double[(n // 64,)](x.contiguous(), out, n)
    return out


def doubled(x, n):
    return 2 * x


def test_another_shape_shows_the_bug_and_the_case_replays(tmp_path):
    options = {"like": [Call(r(128), 128)], "keep": ["dtypes"], "examples": 3, "out": tmp_path}
    (finding,) = check(drops_the_tail, doubled, **options).findings
    assert finding.kind == "inaccurate" and finding.example.endswith("n = 1")
    assert (
        kinds(replay(finding)) == kinds(check(drops_the_tail, doubled, **options | {"examples": 1})) == {"inaccurate"}
    )
    assert check(drops_the_tail, doubled, **options | {"keep": ["shapes", "dtypes"], "out": None}).passed


def test_an_operand_that_is_overwritten_and_returned_is_in_place():
    def in_place(x):
        return x.copy_(small.affine(x, 2.0))

    def spoils(x):
        return x.copy_(small.affine(x, 2.0)).clone()

    options = {"like": [Call(r(4, 6))], "keep": ["shapes", "dtypes"], "examples": 2, "gradients": False}
    result = check(in_place, lambda x: 2 * x, **options)
    assert result.passed and '"x": verify.Operand(inplace=True)' in result.contract
    spoilt = check(spoils, lambda x: 2 * x, **options | {"examples": None})
    assert kinds(spoilt) == {"input-mutated"} and "expanded" not in spoilt.coverage.layouts


def test_a_sign_is_kept_and_shown_as_left_out():
    def guarded(x):
        return small.affine(x.clamp(min=0), 2.0)

    options = {"like": [Call(r(4, 6).abs())], "keep": ["shapes", "dtypes"], "examples": 3}
    result = check(guarded, lambda x: 2 * x, **options)
    assert result.passed and "x stayed in the range that the example call suggests" in left_out(result)
    assert not check(guarded, lambda x: 2 * x, operands={"x": Operand()}, **options).passed


def test_a_dimension_is_not_empty_where_the_reference_then_has_no_number_to_give():
    assert inferred(lambda x: x.mean(-1), Call(r(4, 8)))[1].dims == {"m": Dim(), "n": Dim(min=1)}
    assert inferred(lambda x: x.logsumexp(-1), Call(r(4, 8)))[1].dims == {"m": Dim(), "n": Dim()}


def test_tables_keep_the_structure_that_a_kernel_may_count_on():
    def drawn(reference, *tensors):
        domain = inferred(reference, Call(*tensors))[1]
        return [*plain_example(domain, smallest_sizes(domain, 6), 0).tensors.values()]

    tiled, halves = drawn(torch.mul, r(3, 4).repeat(1, 2), r(3, 4).repeat(1, 2))
    assert torch.equal(*halves.chunk(2, -1)) and not torch.equal(*tiled.chunk(2, -1))
    _, pairs = drawn(torch.mul, r(3, 8), r(3, 4).repeat_interleave(2, -1))
    assert torch.equal(pairs[:, ::2], pairs[:, 1::2])
    _, symmetric = drawn(torch.mul, square := r(5, 5), square + square.T)
    assert torch.equal(symmetric, symmetric.T)
    ramp = torch.linspace(-2, 2, 9)
    assert (drawn(torch.bucketize, r(7), ramp)[1].diff() >= 0).all()
    assert (drawn(torch.mul, r(9), ramp)[1].diff() < 0).any()


def test_a_constant_that_half_precision_lacks_is_drawn_as_its_neighbour():
    domain = inferred(lambda x, scale: x + 1, Call(r(8), torch.tensor(0.1)))[1]
    half = draw_argument(domain, "scale", {}, "float16", Fill(), Layout()).data
    assert abs(half.item() - 0.1) < 1e-4


def test_an_op_that_trusts_its_shapes_is_never_asked_about_wrong_ones():
    normed = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 4)).parametrizations.weight[0]
    terms, _ = inferred(lambda g, v: normed(g, v), Call(r(12, 1), r(12, 20)))
    assert terms.signature == "m 1, m n -> m n"
    for op in (torch._softmax_backward_data, torch._log_softmax_backward_data):
        terms, _ = inferred(lambda dy, y, op=op: op(dy, y, 1, y.dtype), Call(r(12, 20), r(12, 20)))
        assert terms.signature == "m n, m n -> m n"
