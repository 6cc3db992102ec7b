"""Integer vectors that cut an axis into packed sequences. A call often says the same cut in several ways."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import torch

Slot = tuple[str, int]  # a tensor and one of its axes

INDEX_DTYPES = (torch.int16, torch.int32, torch.int64, torch.uint32)
OFFSETS, ENDS, COUNTS, STARTS = "offsets", "ends", "counts", "starts"
LARGEST, STEP, SUM = "largest", "largest step", "sum"
RISING = re.compile(r"offs|^cu_|cum|ptr|bounds", re.IGNORECASE)
# As source, since the printed contract holds it. The edges run from 0 to the total.
_TO_EDGES = {
    OFFSETS: "{0}",
    ENDS: "torch.cat([x.new_zeros(1), {0}])",
    COUNTS: "torch.cat([x.new_zeros(1), {0}.cumsum(0)])",
    STARTS: "torch.cat([{0}, x.new_tensor([{1}])])",
}
_FROM_EDGES = {OFFSETS: "{}", ENDS: "{}[1:]", COUNTS: "{}.diff()", STARTS: "{}[:-1]"}
_FROM_ANY = {
    ENDS: "torch.cat([x.sort().values[:-1], x.new_tensor([{0}])])",
    COUNTS: "torch.cat([x.new_zeros(1), x.sort().values[:-1], x.new_tensor([{0}])]).diff()",
    STARTS: "torch.cat([x.new_zeros(1), x.sort().values[:-1]])",
}


@dataclass(frozen=True)
class Cut:
    way: str
    slot: Slot | None  # the axis that is cut, if any is as long as the sequences together
    leader: str = ""  # the first of several vectors that say the same

    def of(self, edges: torch.Tensor) -> torch.Tensor:
        return {OFFSETS: edges, ENDS: edges[1:], COUNTS: edges.diff(), STARTS: edges[:-1]}[self.way]

    def drawn(self, total: str) -> str:
        """Code that makes such a vector of any `x` between 0 and the total."""
        return _FROM_ANY[self.way].format(total)

    def following(self, leader: "Cut", total: str) -> str:
        """Code that makes this vector of the leader's."""
        if (leader.way, self.way) == (COUNTS, STARTS):
            return f"({self.leader}.cumsum(0) - {self.leader}).to(x.dtype)"
        return _FROM_EDGES[self.way].format(_TO_EDGES[leader.way].format(self.leader, total)) + ".to(x.dtype)"


def measured(measure: str, x: torch.Tensor) -> int:
    """What an integer argument may repeat of a vector."""
    values = (x.long().diff(prepend=x.new_zeros(1).long()) if measure == STEP else x).tolist()
    return sum(values) if measure == SUM else max(values, default=0)


def is_running_total(name: str, x: torch.Tensor) -> bool:
    if x.dtype not in INDEX_DTYPES or x.dim() != 1 or len(x) < 2 or not RISING.search(name):
        return False
    return bool(x[0] == 0 and x[-1] != 0 and (x.long().diff() >= 0).all())


def cuts_in(tensors: Mapping[str, torch.Tensor], held: Collection[str]) -> dict[str, Cut]:
    vectors = {
        name: x.long()
        for name, x in tensors.items()
        if name not in held and x.dtype in INDEX_DTYPES and x.dim() == 1 and len(x) > 1 and x.long().min() >= 0
    }
    found: dict[str, Cut] = {}
    for ways, total in _said_twice(vectors):
        if not ways.keys() & found.keys():
            slot = next(_slots(tensors, total, ways, last=True), None)
            found |= {name: Cut(way, slot, next(iter(ways))) for name, way in ways.items()}
    for name, x in vectors.items():
        for way, edges in _readings(x):
            # Beside an axis of the vector's own length, a total is more likely the longest row, or chance.
            slots = _slots(tensors, int(edges[-1]), [name], last=False)
            if slot := next((at for at in slots if way == OFFSETS or len(tensors[at[0]]) != len(x)), None):
                found.setdefault(name, Cut(way, slot))
    return found


def _readings(x: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """The edges that the vector may stand for."""
    if (x.diff() >= 0).all() and x[-1] > 1:
        yield (OFFSETS, x) if x[0] == 0 else (ENDS, torch.cat([x.new_zeros(1), x]))
    if x.sum() > 1:
        yield COUNTS, torch.cat([x.new_zeros(1), x.cumsum(0)])


def _said_twice(vectors: Mapping[str, torch.Tensor]) -> Iterator[tuple[dict[str, str], int]]:
    """Equal vectors, as for queries and keys, may still differ. So it takes two ways to say one cut."""
    for edges in (edges for x in vectors.values() for _, edges in _readings(x)):
        ways = {
            name: way
            for name, x in vectors.items()
            for way in _FROM_EDGES
            if name.isidentifier() and torch.equal(Cut(way, None).of(edges), x)
        }
        # The first few numbers are a batch's indices, beside lengths that happen to be 1.
        if len({*ways.values()}) > 1 and edges[-1] >= len(edges):
            yield ways, int(edges[-1])


def _slots(tensors: Mapping[str, torch.Tensor], total: int, own: Collection[str], last: bool) -> Iterator[Slot]:
    for name, x in tensors.items():
        if name not in own and total in (x.shape if last else x.shape[: max(x.dim() - 1, 1)]):
            yield name, x.shape.index(total)
