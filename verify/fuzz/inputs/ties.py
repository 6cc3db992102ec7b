"""The dimensions of an example call, and their ties, as far as its reference tells them.

Equal sizes start as one dimension. It is free if the reference takes it both smaller and larger, since a reference
that slices takes one of the two by accident. The rest are tried as sums, products and multiples of each other, and
stay as given if nothing fits. Equal sizes come apart only where the reference reads each part to its end.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, combinations, combinations_with_replacement, count, groupby, islice, permutations, product

import torch

from verify.fuzz.inputs.asking import Answer, Asker, Change, Shapes, Unsure, disturbed
from verify.fuzz.inputs.dtypes import differences
from verify.fuzz.inputs.sequences import INDEX_DTYPES, OFFSETS, Slot
from verify.fuzz.inputs.size_arguments import derived_integers, integers_of, may_be_a_size
from verify.fuzz.model.call import leaves
from verify.fuzz.model.contract import Dim
from verify.fuzz.model.signature import ANY_RANK, ANY_SIZE, Sizes, admits, dimension_names, names_in, size_of

Tie = dict[str, str]  # some dimensions, each as an expression in those that remain

_NUMBER = -1  # the axis in the slot of an integer argument
PRIMES = (5, 7, 11, 13, 17, 19, 23, 29, 31)
_HIGH = 523
_BLOCKS = (2, 4, 8, 16, 32, 64, 128, 256)
_MOST_PARTS, _MOST_LIKELY, _MOST_TIES = 48, 16, 40


def with_integers(asker: Asker, shapes: Shapes, outputs: Sequence[Sequence[str]]) -> Shapes:
    """For a written signature: each integer argument follows a size that it equals, if the reference takes that."""
    sizes = [axis for axis in dict.fromkeys(x for axes in shapes.axes.values() for x in axes) if names_in(axis)]
    derived = derived_integers(asker, shapes)
    choices = {
        name: [*(size for size in sizes if size_of(size, shapes.own) == value), ""]
        for name, value in integers_of(asker).items()
        if name not in derived and may_be_a_size(asker, name, value)
    }
    for chosen in islice(product(*choices.values()), _MOST_PARTS):
        guess = replace(shapes, sized=derived | {name: x for name, x in zip(choices, chosen, strict=True) if x})
        if not guess.sized:
            break
        if answer := asker.ask(guess):
            pairs = zip(outputs, _output_shapes(answer), strict=False)
            if all(admits(axes, shapes.at, shape) for axes, shape in pairs):
                return guess
    return shapes


class Ties:
    """`others` are the tensors of further calls of the same form. Sizes that differ in one of them are not tied."""

    def __init__(self, asker: Asker, others: Sequence[Mapping[str, torch.Tensor]]) -> None:
        self.asker, self._fresh = asker, (f"d{number}" for number in count())
        self.slots: dict[Slot, str] = {}  # the size in each, for those that may vary
        self.own: dict[str, int] = {}
        self.dims: dict[str, Dim] = {}  # the dimensions that are known to vary
        classes: dict[tuple[int, ...], str] = {}
        batched = self._batched()
        for name, x in asker.tensors.items():
            for axis, size in enumerate(() if name in asker.held or asker.domain.given[name].alias else x.shape):
                key = (size, *(other[name].shape[axis] for other in others))
                if size and (max(key) > 1 or (name in batched and not axis)):
                    self.slots[name, axis] = classes[key] = classes.get(key) or next(self._fresh)
                    self.own[classes[key]] = size
        self.at = dict(self.own)
        self._whole: set[str] = set()  # dimensions that the samples tie, whatever the reference takes
        for name, cut in asker.cuts.items():
            if cut.leader and cut.slot and (plain := _one_for_each_sequence(asker, cut.leader)):
                self.slots[name, 0] = self.slots[plain, 0] + "+1" * (cut.way == OFFSETS)
                self._whole |= {self.slots[plain, 0], self.slots.get(cut.slot, "")}
        derived = derived_integers(asker, self.shapes())
        for name, value in integers_of(asker).items():
            equal = [dimension for dimension, size in self.own.items() if size == value]
            if equal and name not in derived and may_be_a_size(asker, name, value):
                self.slots[name, _NUMBER] = equal[0]

    def _batched(self) -> list[str]:
        """The tensors whose leading 1 is a batch. Where it may be a broadcast, none are."""
        tensors = self.asker.tensors
        leading = [name for name, x in tensors.items() if x.shape[:1] == (1,) and x.dim() > 1]
        ranks = {tensors[name].dim() for name in leading}
        alike = len(leading) == 1 or (len(ranks) == 1 and len({tensors[x].shape[-1] for x in leading}) == 1)
        plain = not self.asker.cuts and all(x.shape != (1,) for x in tensors.values())
        first = leading[:1] == list(tensors)[:1]
        return leading if first and plain and alike and (len(leading) == 1 or min(ranks) > 2) else []

    def shapes(self, slots: Mapping[Slot, str] | None = None) -> Shapes:
        slots, given = self.slots if slots is None else slots, self.asker.domain.given
        axes = {
            name: tuple(slots.get((given[name].alias or name, axis), str(size)) for axis, size in enumerate(x.shape))
            for name, x in self.asker.tensors.items()
        }
        shapes = Shapes(axes, self.at, self.own, dims=self.dims)
        sized = {name: size for (name, axis), size in slots.items() if axis == _NUMBER}
        return replace(shapes, sized=derived_integers(self.asker, shapes) | sized)

    def found(self) -> Shapes:
        """Raises Unsure."""
        for name, cut in self.asker.cuts.items():
            if cut.slot is None and name != cut.leader:
                raise Unsure(f"{name} follows from {cut.leader}, and no axis tells where their sequences end")
        self._shrink()
        if free := [slot for slot in self.slots if slot[1] == _NUMBER and self._sizes_a_result(slot)]:
            self.slots, self.at = {slot: x for slot, x in self.slots.items() if slot not in free}, dict(self.own)
            self._shrink()
        if self.asker.ask(self.shapes()) is None:
            raise Unsure("the reference took no smaller call")
        self._check_unread()
        self._count_blocks()
        for name in self._used():
            self._free(name)
        stuck = [name for name in self._used() if name not in self.dims]
        self.at |= {name: self.own[name] for name in stuck}
        while self._tie_some(stuck):
            stuck = [name for name in stuck if name not in self.dims and name in self._used()]
        # A kernel seldom checks that two sizes agree, so that it runs does not show that they may differ.
        for name in () if self.asker.contract.previous_is_reference else self._used():
            self._join_unread(self._split(name))
        for size in () if self.asker.contract.previous_is_reference else dict.fromkeys(self.slots.values()):
            self._split_tied(size)
        self._join_strangers()
        self._join_offsets()
        for name in stuck:
            self._bound(name)
        if all(x.is_floating_point() for x in self.asker.tensors.values()):  # or else indices say what is read
            unread = [name for name in self._used() if name in self.dims and not self._is_read(name)]
            self.dims = {x: dim for x, dim in self.dims.items() if x not in unread or isinstance(dim.min, str)}
        pinned = {name: size for name, size in self.own.items() if name not in self.dims}
        self.slots = {slot: _with_numbers(size, pinned) for slot, size in self.slots.items()}
        if not self.dims:
            raise Unsure("the reference takes no other sizes")
        for name, dim in self.dims.items():
            if not dim.min and self._has_no_answer({name: 0}) and not self._has_no_answer({}):
                self.dims[name] = replace(dim, min=1)
        return self._named()

    def _used(self) -> list[str]:
        return dimension_names([[size for (_, axis), size in self.slots.items() if axis != _NUMBER]])

    def _takes(self, sizes: Sizes, slots: Mapping[Slot, str] | None = None) -> bool:
        return self.asker.ask(self.shapes(slots), sizes) is not None

    def _has_no_answer(self, sizes: Sizes) -> bool:
        """As for the mean of nothing, where the reference gives NaN in place of an error."""
        answer = self.asker.ask(self.shapes(), sizes)
        return answer is not None and any(x.double().isnan().any() for x in answer.outputs if x.is_floating_point())

    def _small(self, name: str) -> int:
        """Each dimension gets a size of its own, so that an answer shows which one it follows."""
        taken = [size for other, size in self.at.items() if other != name]
        return next((prime for prime in PRIMES if prime not in taken), PRIMES[0])

    def _high(self, name: str, step: int = 1) -> int:
        wide = max(self.at.values()) > _HIGH  # a layer's width that stays makes each row dear
        return max(min(2 * self.own[name] + 37, 41 if wide else _HIGH) // step | 1, 5) * step

    def _sizes_a_result(self, number: Slot) -> bool:
        """Such an integer, as the k of a top-k, equals a size only by chance."""
        size = self.slots[number]
        answers = [self.asker.ask(self.shapes(self.slots | {number: f"{size}{step}"})) for step in ("-1", "", "+1")]
        return len({tuple(_output_shapes(answer)) for answer in answers if answer}) == 3

    def _shrink(self) -> None:
        """Makes every later question cheap. Sizes that are never a width go first, since they are seldom pinned."""
        small = {name: PRIMES[at % len(PRIMES)] for at, name in enumerate(self.own)}
        if self._takes(small):
            self.at |= small
            return
        widths = {axes[-1] for axes in self.shapes().axes.values() if len(axes) > 1}
        for name in sorted(self.own, key=lambda name: (name in widths, -self.own[name])):
            if self._takes({name: self._small(name)}):
                self.at[name] = self._small(name)

    def _check_unread(self) -> None:
        """A table or a workspace that only the function uses follows the other sizes in a way that nothing tells."""
        shapes = self.shapes()
        written = answer.written if (answer := self.asker.ask(shapes)) else {}
        for name, x in self.asker.tensors.items():
            others = dimension_names([axes for other, axes in shapes.axes.items() if other != name])
            private = len(self.asker.tensors) > 1 and not {*dimension_names([shapes.axes[name]])} <= {*others}
            table = not x.is_floating_point() and x.numel() > 1 and bool((x != x.flatten()[0]).any())
            asked = (private or table) and name not in written and name not in self.asker.held
            if asked and self.asker.ignores(shapes, name):
                if self.asker.is_small(shapes, self.own) and not self.asker.ignores(self.asker.as_given, name):
                    raise Unsure(f"in other sizes, no integers were found with which the reference reads {name}")
                raise Unsure(f"the reference does not use {name}, so nothing tells how that follows the other sizes")

    def _count_blocks(self) -> None:
        """A size that has one for each block of another, as scales and packed bits do. The reference takes more."""
        for few, many in permutations(self._used(), 2):
            blocks = {*_BLOCKS, *integers_of(self.asker).values()}
            blocks = {block for block in blocks if -(-self.own[many] // block) == self.own[few] > 1}
            for block in sorted(blocks) if {few, many} <= {*self._used()} and self._is_alone(few) else ():
                tries = {(3, 3 * block): True, (3, 3 * block + 1): False, (4, 3 * block + 1): True}
                if all(self._takes({few: a, many: b}) == taken for (a, b), taken in tries.items()):
                    self.slots = self._tied({few: f"({many}+{block - 1})//{block}"})
                    break

    def _is_alone(self, name: str) -> bool:
        """Whether it is part of no expression."""
        return sum(name in names_in(size) for size in self.slots.values()) == len(self._members(name))

    def _moves(self, name: str, slots: Mapping[Slot, str], step: int = 1) -> bool:
        return all(self._takes({name: size}, slots) for size in (self._high(name, step), 2 * step, 3 * step))

    def _free(self, name: str) -> None:
        """An integer that holds the size back, such as a number of groups, is let go."""
        numbers = [slot for slot, size in self.slots.items() if size == name and slot[1] == _NUMBER][:3]
        for loose in (each for many in range(len(numbers) + 1) for each in combinations(numbers, many)):
            slots = {slot: size for slot, size in self.slots.items() if slot not in loose}
            if self._moves(name, slots):
                self.slots, self.dims[name] = slots, Dim()
                self.at[name] = self._small(name) if self._takes({name: self._small(name)}) else self.at[name]
                return

    def _tied(self, tie: Tie) -> dict[Slot, str]:
        return {slot: tie.get(size, size) for slot, size in self.slots.items()}

    def _tie_some(self, stuck: list[str]) -> bool:
        """Takes the first tie whose dimensions all move, in the finest steps that any does."""
        ties = [*islice(self._ties(sorted(stuck, key=self.own.__getitem__)), _MOST_TIES), *({x: x} for x in stuck)]
        groups = [value for value in integers_of(self.asker).values() if value <= 256]
        for step, tie in product(sorted({3, *groups, *(2**power for power in range(9))}), ties):
            slots, roots = self._tied(tie), dimension_names([list(tie.values())])
            if any(self.own[root] % step for root in roots):
                continue
            if all(self._moves(root, slots, step) for root in roots):
                if step > 1 and any(self._takes({root: self._high(root, step) + 1}, slots) for root in roots):
                    continue  # the steps only passed over a lower bound
                self.slots = slots
                for root in roots:
                    self.dims[root], small = Dim(multiple_of=step), self._small(root) if step == 1 else 3 * step
                    self.at[root] = small if self._takes({root: small}) else self.at[root]
                return True
        return False

    def _ties(self, stuck: list[str]) -> Iterator[Tie]:
        """`stuck` runs from the smallest size up."""
        own = self.own
        for a, b, whole in combinations(stuck, 3):
            yield from ({whole: size} for size in (f"{a}+{b}", f"{a}*{b}") if size_of(size, own) == own[whole])
        for a, b in combinations(stuck, 2):
            yield from [{b: f"{a}+{own[b] - own[a]}"}] * (0 < own[b] - own[a] <= 4)
        for group in (each for many in range(2, len(stuck) + 1) for each in combinations(stuck, many)):
            unit, root = math.gcd(*(own[name] for name in group)), group[0]
            if unit != own[root]:
                if unit == 1 or own[group[-1]] > 16 * unit:
                    continue
                root = next(self._fresh)
                own[root] = self.at[root] = unit
            yield {name: root if own[name] == unit else f"{own[name] // unit}*{root}" for name in group}
        for (a, b), block in product(combinations(stuck, 2), _BLOCKS):
            yield from [{a: f"({b}+{block - 1})//{block}"}] * (own[b] % block > 0 and own[b] // block + 1 == own[a])

    def _members(self, name: str) -> list[Slot]:
        return [slot for slot, size in self.slots.items() if size == name]

    def _split(self, name: str) -> list[str]:
        """The dimensions into which this one's axes fall, if the reference takes them in different sizes."""
        members = self._members(name)
        if name in self._whole:
            return [name]
        if any(self._takes({}, self.slots | {slot: f"{name}+1"}) for slot in members if slot[1] == _NUMBER):
            return [name]  # nothing tells which part the integer follows
        alone = self._is_alone(name)
        most = len(members) // 2 if alone and self.dims.get(name) == Dim() else len(members) - alone
        for part in _parts(members, most):
            new = next(self._fresh)
            self.own[new], self.at[new] = self.own[name], self.at[name]
            if self._moves(new, slots := self.slots | dict.fromkeys(part, new)):
                self.slots, self.dims[new] = slots, Dim()
                self.at[new] = self._small(new) if self._takes({new: self._small(new)}) else self.at[new]
                return [new, *self._split(name)]
            del self.own[new], self.at[new]
        return [name]

    def _split_tied(self, size: str) -> None:
        """Of the axes that one tie gave this size, some may equal the rest by chance, as a batch does the heads."""
        members = self._members(size)
        if size.isalnum() or any(axis == _NUMBER for _, axis in members):
            return
        if {*names_in(size)} & self._whole or not {*names_in(size)} <= self.dims.keys():
            return
        cuts = tuple(slot for slot in members if slot[0] in self.asker.cuts)  # those stay together
        parts = _parts([slot for slot in members if slot not in cuts], len(members) - 1)
        parts += [cuts] * (0 < len(cuts) < len(members))
        small = {name: self.at[name] for name in names_in(size)}
        if size_of(size, self.at) == 1:  # one block, which the reference would broadcast against any size
            self.at |= {name: self.own[name] for name in small}
        is_split = any(self._comes_apart(size, part) for part in parts)
        self.at |= small
        if is_split:
            self._split_tied(size)

    def _comes_apart(self, size: str, part: Sequence[Slot]) -> bool:
        new, before = next(self._fresh), self.slots
        self.own[new], self.at[new] = size_of(size, self.own), size_of(size, self.at)
        self.slots, self.dims[new] = before | dict.fromkeys(part, new), Dim()
        if not (self._moves(new, self.slots) and self._is_read(new)):
            self.slots = before
            del self.own[new], self.at[new], self.dims[new]
            return False
        self.at[new] = self._small(new) if self._takes({new: self._small(new)}) else self.at[new]
        self._join_unread(self._split(new))
        return True

    def _join_unread(self, parts: list[str]) -> None:
        """A part that the reference cuts short, as `zip` does, goes back to one on the same axis of another tensor."""
        for name in list(parts):
            if len(parts) > 1 and self.dims.get(name) == Dim() and not self._is_read(name):
                parts.remove(name)
                axes = {axis for _, axis in self._members(name)}
                other = max(parts, key=lambda part: len(axes & {axis for _, axis in self._members(part)}))
                self.slots = {slot: re.sub(rf"\b{name}\b", other, size) for slot, size in self.slots.items()}
                del self.dims[name]

    def _join_strangers(self) -> None:
        """Two tensors of one shape keep it if nothing links them: no dimension, and no result that both bear on.

        They are in one call only to share a launch. The members of a list are meant to differ.
        """
        tensors = {name: x for name, x in self.asker.tensors.items() if "." not in name and x.is_floating_point()}
        for one, other in combinations(tensors, 2):
            ours, theirs = (self.shapes().axes[name] for name in (one, other))
            plain = all(self.dims.get(axis) == Dim() for axis in (*ours, *theirs)) and not {*ours} & {*theirs}
            if tensors[one].shape == tensors[other].shape and ours and plain and not self._meet(one, other):
                tie = dict(zip(theirs, ours, strict=True))
                self.slots = {slot: _replaced(size, tie) for slot, size in self.slots.items()}
                self.dims = {name: dim for name, dim in self.dims.items() if name not in tie}

    def _join_offsets(self) -> None:
        """Offsets are one longer than what there is for each sequence, though a reference that zips takes any."""
        leading = {size for (_, axis), size in self.slots.items() if axis == 0}
        for edges in {self.slots.get((x, 0), "") for x, cut in self.asker.cuts.items() if cut.way == OFFSETS}:
            each = (x for x in self._used() if x in leading and self.own[x] + 1 == self.own.get(edges))
            each = (x for x in each if self.dims.get(x) == self.dims.get(edges) == Dim() and not self._is_read(x))
            if self._is_alone(edges) and (name := next(each, None)):
                self.slots = self._tied({edges: f"{name}+1"})
                del self.dims[edges]

    def _meet(self, *names: str) -> bool:
        shapes = self.shapes()
        plain, *others = (self.asker.ask(shapes, changes=x) for x in ({}, *({name: disturbed} for name in names)))
        if plain is None or not all(each and len(each.tensors) == len(plain.tensors) for each in others):
            return True
        results = zip(plain.tensors, *(each.tensors for each in others if each), strict=True)
        return any(all(x.shape != old.shape or differences(x, old).any() for x in new) for old, *new in results)

    def _is_read(self, name: str) -> bool:
        """Whether the far end of a dimension bears on the results, while it is longer than the others."""
        dim, shapes = self.dims[name], self.shapes()
        sizes = {name: self._high(name, int(dim.multiple_of)) if dim.max is None else int(dim.max)}
        answer = self.asker.ask(shapes, sizes)
        if answer is None or any(sizes[name] in x.shape for x in answer.outputs):
            return True

        def far_end(axis: int) -> Change:
            return lambda x: torch.cat([x.chunk(2, axis)[0], disturbed(x.chunk(2, axis)[1])], axis)

        slots = [slot for slot, size in self.slots.items() if name in names_in(size) and slot[1] != _NUMBER]
        changes, tensors = {tensor: far_end(axis) for tensor, axis in slots}, self.asker.tensors
        indices = [x for x, y in tensors.items() if y.dtype in INDEX_DTYPES and x not in self.asker.cuts]
        if slots and all(tensor in indices and axis for tensor, axis in slots):
            return True  # the width of a table, of which the lengths say how much is read
        # Only integers may lead to the far end. Two caches of one shape do not come apart for that.
        together = all(
            (x, axis) in slots for at, axis in slots for x in tensors if tensors[x].shape == tensors[at].shape
        )
        pointing = ({x: self.asker.filled(x, sizes[name] - 1)} for x in indices if together and x not in changes)
        answers = chain([({}, answer)], ((others, self.asker.ask(shapes, sizes, others)) for others in pointing))
        return any(each and not each.same(self.asker.ask(shapes, sizes, others | changes)) for others, each in answers)

    def _bound(self, name: str) -> None:
        """A size that may only grow, as beside a window, or only shrink, as under a table of positions."""
        own = self.own[name]
        slots = {slot: size for slot, size in self.slots.items() if size != name or slot[1] != _NUMBER}
        if name not in self._used() or (slots != self.slots and self._takes({name: own + 1})):
            return
        if all(self._takes({name: size}, slots) for size in (own + 1, own + 37)):
            least: int | str = bisect_left(range(own), True, 1, key=lambda size: self._takes({name: size}, slots))
            for other in (other for other in self.dims if self.at[other] == least):
                if not self._takes({other: self.at[other] + 1, name: self.at[other]}, slots):
                    least = other
            self.slots, self.dims[name] = slots, Dim(min=least)
        elif own > 4 and all(self._takes({name: size}, slots) for size in (3, own - 1)):
            self.slots, self.dims[name], self.at[name] = slots, Dim(max=own), 3

    def _named(self) -> Shapes:
        """With letters that no argument has, in the order of the axes."""
        used, domain = self._used(), self.asker.domain
        taken = {*leaves(domain.blanks, domain.positional), *domain.operands}
        letters = [x for x in ("n" * (len(used) == 1) + "mnkpqrstuvw") if x not in taken]
        letters += [f"n{number}" for number in range(len(used))]
        names = dict(zip(used, letters, strict=False))
        self.slots = {slot: re.sub(r"d\d+", lambda x: names[x[0]], size) for slot, size in self.slots.items()}
        self.dims = {new: self.dims[old] for old, new in names.items()}
        floors = {name: dim.min for name, dim in self.dims.items() if isinstance(dim.min, str)}
        self.dims |= {name: Dim(min=names.get(least, self.own[least])) for name, least in floors.items()}
        self.at, self.own = ({new: sizes[old] for old, new in names.items()} for sizes in (self.at, self.own))
        return self.shapes()


def _parts(members: Sequence[Slot], most: int) -> list[tuple[Slot, ...]]:
    """The smallest parts, of up to `most` axes; then each tensor's first axis, as a batch is beside as many heads."""
    smallest = (part for many in range(most) for part in combinations(members, many + 1))
    by_tensor = [list(slots) for _, slots in groupby(members, key=lambda slot: slot[0])]
    firsts, alone = [x[0] for x in by_tensor if len(x) > 1], [x[0] for x in by_tensor if len(x) == 1]
    likely = ((*firsts, *some) for many in range(len(alone) + 1) for some in combinations(alone, many))
    return list(
        dict.fromkeys([*islice(smallest, _MOST_PARTS), *islice(likely, _MOST_LIKELY if firsts and most else 0)])
    )


def _one_for_each_sequence(asker: Asker, leader: str) -> str:
    return next((name for name, cut in asker.cuts.items() if cut.leader == leader and cut.way != OFFSETS), "")


def _replaced(size: str, names: Mapping[str, int | str]) -> str:
    return re.sub(r"d\d+", lambda name: str(names.get(name[0], name[0])), size)


def _with_numbers(size: str, numbers: Sizes) -> str:
    text = _replaced(size, numbers)
    return text if names_in(text) else str(size_of(text, {}))


def output_axes(asker: Asker, shapes: Shapes) -> tuple[tuple[str, ...], ...]:
    """For each axis of each output, the first size that fits every answer. Raises Unsure."""
    points = [shapes.at, *[shapes.own] * asker.is_small(shapes, shapes.own)]
    for name, dim in shapes.dims.items():
        step = int(dim.multiple_of)
        points += [
            {**shapes.at, name: shapes.at[name] + more * step}
            for more in (1, (20 if max(shapes.at.values()) > _HIGH else 200) // step + 2)
        ]
    answers = [(sizes, _output_shapes(answer)) for sizes in points if (answer := asker.ask(shapes, sizes))]
    if len({len(outputs) for _, outputs in answers}) != 1 or not answers[0][1]:
        raise Unsure("the reference has no fixed number of results")
    known = list(dict.fromkeys([*shapes.dims, *(axis for axes in shapes.axes.values() for axis in axes)]))
    known += [f"{a}{sign}{b}" for a, b in combinations_with_replacement(shapes.dims, 2) for sign in "*+"]

    def axis_of(seen: Sequence[int]) -> str:
        guesses = [str(seen[0]), *known]
        for name in shapes.dims if seen[0] else ():
            size = answers[0][0][name]
            guesses += [f"{seen[0] // size}*{name}", f"{name}//{size // seen[0] or 1}", f"{name}{seen[0] - size:+}"]
        fitting = (x for x in guesses if all(size_of(x, at) == n for (at, _), n in zip(answers, seen, strict=True)))
        return next(fitting, ANY_SIZE)

    return tuple(
        tuple(map(axis_of, zip(*each, strict=True))) if len({*map(len, each)}) == 1 else (ANY_RANK,)
        for each in zip(*(outputs for _, outputs in answers), strict=True)
    )


def _output_shapes(answer: Answer) -> list[torch.Size]:
    return [x.shape for x in answer.outputs or answer.written.values()]
