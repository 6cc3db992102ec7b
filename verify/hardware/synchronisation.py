# mypy: allow-untyped-defs
"""Cases for clusters, barriers, fences, timers, stores to one place, and the edges of tensor descriptors."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import triton
import triton.language as tl

from verify.hardware.case import Arguments, CardCase, Tensor, output

THREADS = 128
_CLUSTER_SYNC = "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;"
_NEXT_RANK = "mov.u32 a, %cluster_nctarank; add.u32 b, rank, 1; rem.u32 b, b, a;"


def in_each_thread(body: str) -> str:
    """PTX that gives `body` an input `x`, read from `source`, and stores the `y` that it leaves.

    `buffer` is the address of 512 bytes of shared memory, in which `own` is this thread's word. `bar` is 8 more.
    """
    return f"""{{
        .shared .align 1024 .b32 words[{THREADS + 2}];
        .reg .b32 x, y, a, b, t, rank, buffer, own, bar; .reg .b64 source, target, u, v; .reg .pred p, first;
        mov.u32 t, %tid.x; mov.u32 a, %ctaid.x; mov.u32 rank, %cluster_ctarank; setp.eq.u32 first, t, 0;
        mad.lo.u32 a, a, {THREADS}, t; mad.wide.u32 target, a, 4, $1; mad.wide.u32 source, a, 4, $2;
        mov.u32 buffer, words; mad.lo.u32 own, t, 4, buffer; add.u32 bar, buffer, {4 * THREADS};
        ld.global.u32 x, [source];
        {body}
        st.global.u32 [target], y; mov.u32 $0, 0;
    }}"""


def wait_for_phase(scope: str = "") -> str:
    return f"{{ again: mbarrier.try_wait.parity{scope}.shared::cta.b64 p, [bar], 0; @!p bra again; }}"


def start_mbarrier(count: int) -> str:
    return f"@first mbarrier.init.shared::cta.b64 [bar], {count}; bar.sync 0;"


@triton.jit
def threads(out, source, extra, PTX: tl.constexpr):
    zero = tl.inline_asm_elementwise(PTX, "=r,l,l", [out.to(tl.int64), source.to(tl.int64)], tl.int32, False, 1)
    tl.store(out + tl.arange(0, 512), 0, zero != 0)  # Triton plans a cluster from a kernel's stores


@triton.jit
def clipped_store(out, source, rows, columns, ADD: tl.constexpr):
    descriptor = tl.make_tensor_descriptor(out, [rows, columns], [64, 1], [8, 32])
    tile = tl.load(source + tl.arange(0, 8)[:, None] * 32 + tl.arange(0, 32)[None, :])
    if ADD:
        descriptor.atomic_add([0, 32 * tl.program_id(0)], tile)
    else:
        descriptor.store([0, 32 * tl.program_id(0)], tile)


@triton.jit
def clipped_load(out, source, rows, columns, row, column):
    tile = tl.make_tensor_descriptor(source, [rows, columns], [64, 1], [8, 32]).load([row, column])
    tl.store(out + tl.arange(0, 8)[:, None] * 32 + tl.arange(0, 32)[None, :], tile)


def _case(group: str, name: str, body: str, cluster: int = 1, programs: int = 2, extra: Tensor | int = 0) -> CardCase:
    count = programs * cluster * THREADS
    arguments = (output("int32", count), Tensor("int32", (count,), "wide"), extra)
    options = {"PTX": in_each_thread(body), "num_ctas": cluster}
    return CardCase(group, name, "synchronisation.threads", arguments, options, programs)


def _clusters() -> Iterator[CardCase]:
    registers = ("ctaid.x", "nctaid.x", "clusterid.x", "nclusterid.x", "cluster_ctaid.x", "cluster_nctarank")
    remote = f"{_NEXT_RANK} mapa.shared::cluster.u32 a, own, b;"
    bodies = {
        "special registers": "mov.u32 y, rank;"
        + "".join(f"mov.u32 a, %{x}; mad.lo.u32 y, y, 20, a;" for x in registers),
        "ranks of addresses": f"{remote} getctarank.shared::cluster.u32 y, a; sub.u32 a, a, own; add.u32 y, y, a;"
        "shr.u32 a, own, 24; mad.lo.u32 y, a, 100, y;",
        "remote load": f"st.shared.u32 [own], x; {_CLUSTER_SYNC} {remote} ld.shared::cluster.u32 y, [a];",
        "remote store": f"{_CLUSTER_SYNC} {remote} st.shared::cluster.u32 [a], x; {_CLUSTER_SYNC}"
        "ld.shared::cluster.u32 y, [own];",
        "generic remote load": f"st.shared.u32 [own], x; {_CLUSTER_SYNC} {_NEXT_RANK} cvt.u64.u32 u, own;"
        "cvta.shared.u64 u, u; mapa.u64 u, u, b; ld.u32 y, [u];",
        "remote atomic": f"st.shared.u32 [own], 0; {_CLUSTER_SYNC} mapa.shared::cluster.u32 a, own, 0;"
        f"red.relaxed.cluster.shared::cluster.add.u32 [a], x; {_CLUSTER_SYNC} ld.shared.u32 y, [own];",
        "remote mbarrier": f"{start_mbarrier(THREADS)} {_CLUSTER_SYNC} {remote} st.shared::cluster.u32 [a], x;"
        "mapa.shared::cluster.u32 a, bar, b; mbarrier.arrive.release.cluster.shared::cluster.b64 _, [a];"
        f"{wait_for_phase('.acquire.cluster')} ld.shared.u32 y, [own];",
    }
    for name, body in bodies.items():
        for cluster in (2, 4):
            yield _case("clusters", f"{name} in a cluster of {cluster}", body + _CLUSTER_SYNC, cluster)
    multicast = (
        f"{start_mbarrier(1)} @first mbarrier.arrive.expect_tx.shared::cta.b64 _, [bar], {4 * THREADS};"
        f"fence.proxy.async; {_CLUSTER_SYNC} mov.b64 u, threads_param_2; cvta.param.u64 u, u; mov.u32 a, %clusterid.x;"
        "setp.eq.and.u32 p, rank, 1, first; mov.u32 b, 0; { .reg .b16 blocks; mov.b16 blocks, 3;"
        "@p cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        f" [buffer], [u, {{b, a}}], [bar], blocks; }} {wait_for_phase()} ld.shared.u32 y, [own]; {_CLUSTER_SYNC}"
    )
    yield _case("clusters", "multicast", multicast, 2, extra=Tensor("int32", (8, 16), "wide", block=(8, 16)))
    a, b = Tensor("float16", (150, 208), "normal"), Tensor("float16", (56, 208), "normal")
    arguments: Arguments = (*(replace(tensor, block=(64, 64)) for tensor in (output("float16", 150, 56), a, b)), 208)
    yield CardCase("clusters", "matmul in a cluster of 2", "descriptor_matmul", arguments, {"num_ctas": 2}, 3)


def _synchronisation() -> Iterator[CardCase]:
    copy, neighbour = "cp.async.ca.shared.global [own], [source], 4;", "xor.b32 a, own, 256; ld.shared.u32 y, [a];"
    votes = "and.b32 a, x, {}; setp.ne.u32 p, a, 0; bar.red.{}.pred p, 1, {}; selp.u32 y, 1, 0, p;"
    bodies = {
        "cp.async.mbarrier.arrive.noinc": f"{start_mbarrier(THREADS)} {copy}"
        f"cp.async.mbarrier.arrive.noinc.shared.b64 [bar]; {wait_for_phase()} {neighbour}",
        "cp.async.mbarrier.arrive": f"{start_mbarrier(THREADS)} {copy} cp.async.mbarrier.arrive.shared.b64 [bar];"
        f"mbarrier.arrive.shared.b64 _, [bar]; {wait_for_phase()} {neighbour}",
        "bar.red.popc": f"setp.gt.s32 p, x, 3; bar.red.popc.u32 y, 1, {THREADS}, p; bar.red.popc.u32 a, 1, !p;"
        "mad.lo.u32 y, a, 1000, y;",
        **{f"bar.red.{op}, mask {mask}": votes.format(mask, op, "!p") for op in ("and", "or") for mask in (0, 1)},
        "constant expressions": "add.s32 y, x, 1+2*3; add.s32 y, y, WARP_SZ; xor.b32 y, y, ~5&1<<4;",
        "timers": "mov.u64 u, %globaltimer; mov.u32 a, %clock; later: nanosleep.u32 100; mov.u64 v, %globaltimer;"
        "sub.u64 v, v, u; setp.lt.u64 p, v, 5000; @p bra later; mov.u32 b, %clock; setp.ne.u32 p, a, b;"
        "selp.u32 y, 1, 0, p;",
        "%smid": "mov.u32 a, %smid; mov.u32 b, %nsmid; setp.lt.u32 p, a, b; selp.u32 y, 1, 0, p;",
        "fences between programs": handover("fence.release.gpu;", "fence.acquire.gpu;"),
    }
    for name, body in bodies.items():
        yield _case("barriers, fences and timers", name, body)


def handover(release: str, acquire: str, store: str = "relaxed.gpu", load: str = "relaxed.gpu") -> str:
    """Each thread of program 1 passes its input to program 0, and raises a flag in its own output."""
    apart = 4 * THREADS
    return (
        "mov.u32 a, %ctaid.x; setp.eq.u32 p, a, 0; mov.u32 y, 1; @p bra take;"
        f"add.u32 x, x, 1; st.global.u32 [source], x; {release} st.{store}.global.u32 [target], y; exit;"
        f"take: ld.{load}.global.u32 a, [target+{apart}]; setp.eq.u32 p, a, 0; @p bra take;"
        f"{acquire} ld.global.u32 y, [source+{apart}];"
    )


def _stores_that_meet() -> Iterator[CardCase]:
    """Lanes store their own numbers to few places in their warp's 128 bytes. PTX leaves open which of them stays."""
    places = {
        "one place": "mov.u32 a, 0;",
        "pairs": "shr.u32 a, t, 1;",
        "fours": "shr.u32 a, t, 2;",
        "every other lane": "and.b32 a, t, 1;",
        "every eighth lane": "and.b32 a, t, 7;",
        "every sixteenth lane": "and.b32 a, t, 15;",
        "scattered": "mul.lo.u32 a, x, 0x9E3779B1; shr.u32 a, a, 29;",
        "some lanes": "mul.lo.u32 a, x, 0x9E3779B1; setp.lt.s32 p, a, 0; bfe.u32 a, a, 20, 2;",
    }
    stores = {
        "st.shared.u8": (1, "b"),
        "st.shared.u16": (2, "b"),
        "st.shared.u32": (4, "b"),
        "st.shared.v2.u32": (8, "{b, b}"),
        "st.shared.v4.u32": (16, "{b, b, b, b}"),
        "stmatrix.sync.aligned.m8n8.x4.shared.b16": (16, "{b, x, y, t}"),
    }
    for (store, (size, values)), (name, place) in product(stores.items(), places.items()):
        if name != "some lanes" or "aligned" not in store:
            body = (
                f"st.shared.u32 [own], 0; bar.sync 0; setp.eq.u32 p, t, t; add.u32 b, t, 1; {place}"
                f"mul.lo.u32 a, a, {size}; and.b32 a, a, 127; and.b32 y, t, 96; mad.lo.u32 a, y, 4, a;"
                "add.u32 a, a, buffer; add.u32 x, b, 1000; add.u32 y, b, 2000; add.u32 t, b, 3000;"
                f"{'@p' * (name == 'some lanes')} {store} [a], {values}; bar.sync 0; ld.shared.u32 y, [own];"
            )
            yield _case("stores that meet", f"{store} to {name}", body)


def _descriptor_edges() -> Iterator[CardCase]:
    for dtype in ("int8", "float16", "float32", "float64"):
        whole, tile = Tensor(dtype, (8, 64), "wide", output=True), Tensor(dtype, (8, 32), "wide")
        for columns in (17, 33, 48):
            for adds in (False, True)[: 1 + (dtype in ("float16", "float32"))]:
                name = f"descriptor {'atomic_add' if adds else 'store'} of {dtype} into {columns} columns"
                arguments: Arguments = (whole, tile, 5, columns)
                yield CardCase("descriptor edges", name, "synchronisation.clipped_store", arguments, {"ADD": adds}, 2)
        for row, column in ((-3, -16), (2, 16)):
            arguments = (output(dtype, 8, 32), replace(whole, output=False), 5, 19, row, column)
            name = f"descriptor load of {dtype} at {row}, {column}"
            yield CardCase("descriptor edges", name, "synchronisation.clipped_load", arguments)


def synchronisation_cases() -> list[CardCase]:
    return [*_clusters(), *_synchronisation(), *_stores_that_meet(), *_descriptor_edges()]
