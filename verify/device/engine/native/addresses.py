"""Turns the addresses of each state space into host pointers. No access gets past without a bounds check."""

import ctypes
from collections.abc import Callable, Iterator
from functools import cache

from verify.device.engine.native import clocks, shared
from verify.device.engine.native.builder import Number, Value
from verify.device.engine.native.races import ADDRESSES, HOSTS, LOCATED_BYTES, REGIONS, tracker
from verify.device.engine.native.routine import Leaf, Routine
from verify.device.engine.native.structures import (
    FIRST_TENSOR_TAG,
    LANES,
    LOCAL_TAG,
    SHARED_TAG,
    UNTAGGED,
    WIDEST_LOAD,
    Access,
    Queue,
    Record,
    Region,
    Status,
    WarpCode,
    as_number,
    as_pointer,
    tag_of,
)

_BYTES_A_PASS = 128


def address_of(operand: list[Leaf], lane: Value | None) -> Value:
    base, offset = operand[:2]
    return base.read(base.storage, lane).to("i64") + offset.word


class _Locator(WarpCode):
    """Finds the host address and region of each lane's global address.

    It takes the buffer of lanes, their mask, the size and alignment of each, and the access's flags.
    """

    def __init__(self) -> None:
        super().__init__("ptr", "i32", "i64", "i64", "i64")
        self.located, mask, self.size, self.alignment, self.access = self.arguments
        self.writes = self.access.has(Access.WRITE)
        addresses = (self.located + ADDRESSES).load("i64", LANES)
        tag = tag_of((self.located + ADDRESSES + mask.trailing_zeros() * 8).load("i64"))
        with self.when(self._names_region(tag)):  # the usual access: all lanes are well inside one tensor
            region = self._region(tag)
            offsets, limit = addresses - region["start"].get(), region["size"].get()
            wrong = (offsets > limit - self.size) | (addresses & self.alignment - 1).ne(0)
            has_gaps = self.writes & region["axes"].get().ne(0)
            with self.when((wrong.mask() & mask).eq(0) & (self.size <= limit) & ~has_gaps):
                (self.located + HOSTS).store(offsets + as_number(region["host"].get()))
                self._note_write(region)
                with self.when(self.writes | as_number(region["shadow"].get()).ne(0) | self.access.ne(Access.READ)):
                    (self.located + REGIONS).store(as_number(region.pointer).splat(LANES))
                    self._track_read(mask)
                self.finish(Status.NEXT)
        with self.set_bits(mask) as lane:
            self._locate(self.located + lane * 8)
        self._track_read(mask)

    def _track_read(self, mask: Value) -> None:
        with self.when(self.checking & ~self.writes):
            self.run(tracker(False), self.located, mask, self.size, self.access, self.located, self.located)

    def _note_write(self, region: Record) -> None:
        with self.when(self.writes):
            region["written"].set(1)

    def _region(self, tag: Value) -> Record:
        return Record(Region, self.launch["regions"].get() + tag * ctypes.sizeof(Region))

    def _names_region(self, tag: Value) -> Value:
        return tag - 1 < self.launch["tag_count"].get() - 1

    def _find(self, address: Value) -> tuple[Record, Value]:
        """The region of a global address, and the address as that region counts it."""
        tag, tagged = self.variable(tag_of(address)), self.variable(address)
        with self.when(~self._names_region(tag.get())):
            # A pointer that the kernel loaded from a tensor has no tag. Region 0 is empty, so a miss faults.
            tag.set(UNTAGGED)
            with self.count(self.launch["region_count"].get() - FIRST_TENSOR_TAG) as index:
                region = self._region(index + FIRST_TENSOR_TAG)
                offset = address - as_number(region["host"].get())
                # The last match wins: a whole tensor comes after the arguments that are views of it.
                with self.when(offset < region["size"].get()):
                    tag.set(index + FIRST_TENSOR_TAG)
                    tagged.set(region["start"].get() + offset)
        return self._region(tag.get()), tagged.get()

    def _require_no_gap(self, region: Record, offset: Value, address: Value) -> None:
        rest = self.variable(offset)
        with self.count(region["axes"].get()) as axis:
            stride, length = region.item("strides", axis).get(), region.item("sizes", axis).get()
            self.fail_if(rest.get() // stride >= length, Status.GAP, address=address, access=self.access)
            rest.set(rest.get() % stride)
        run = region["run"].get()
        first_in_gap = address + (rest.get() < run).where(run - rest.get(), 0)
        self.fail_if(rest.get() + self.size > run, Status.GAP, address=first_in_gap, access=self.access)

    def _locate(self, lane: Value) -> None:
        region, address = self._find((lane + ADDRESSES).load("i64"))
        offset, limit = address - region["start"].get(), region["size"].get()
        details = {"address": address, "access": self.access}
        is_outside, stand_in = (offset >= limit) | (offset + self.size > limit), region["outside"].get()
        is_spared = as_number(stand_in).ne(0) & ~self.writes & self.size.eq(self.alignment) & (self.size <= WIDEST_LOAD)
        self.fail_if(is_outside & ~is_spared, Status.OUT_OF_BOUNDS, size=self.size, **details)
        self.fail_if((address & self.alignment - 1).ne(0), Status.MISALIGNED, size=self.alignment, **details)
        with self.when(self.writes & region["axes"].get().ne(0)):
            self._require_no_gap(region, offset, address)
        self._note_write(region)
        (lane + HOSTS).store(region["host"].get() + offset)
        (lane + REGIONS).store(region.pointer)
        with self.when(is_outside):
            (lane + REGIONS).store(self._region(offset.like(UNTAGGED)).pointer)  # which has no marks
            # A load that is partly inside keeps its place: being aligned, it lies in one of the tensor's pages.
            with self.when(limit.eq(0) | ((offset >= limit) & (offset + self.size - 1 >= limit))):
                (lane + HOSTS).store(stand_in)


_locator = cache(_Locator)


class Lanes:
    """One access of a warp, which has passed its bounds check. A buffer holds each lane's bytes, end to end."""

    def __init__(self, r: Routine, mask: Value, size: Number, access: Access) -> None:
        self.r, self.mask, self.size, self.access = r, mask, size, access

    def host(self, lane: Value) -> Value:
        raise NotImplementedError

    def are_adjacent(self) -> Value:
        """Whether all 32 lanes lie side by side."""
        return self.r.constant(0, "i1")

    def before_write(self, new: Value) -> None:
        """Call with the buffer that is about to be written."""

    def after_write(self, new: Value) -> None:
        """Call with the buffer that has been written."""

    def _own_bytes(self, buffer: Value, lane: Value) -> Value:
        return buffer + lane.to("i64") * self.size

    def read(self, buffer: Value) -> None:
        """Leaves the bytes of lanes outside the mask as they are."""
        r, adjacent, size = self.r, self.are_adjacent(), self._fixed_size
        with r.when(adjacent):
            buffer.store(self.host(self.mask.like(0)).load("i8", size * LANES))
        with r.when(~adjacent & self.mask.eq(-1)):  # in registers, since a wide load must wait for narrow stores
            first, *rest = parts = [self.host(self.mask.like(lane)).load(*_unit(size)) for lane in range(LANES)]
            buffer.store(first.joined(*rest) if first.lanes else r.join(parts))
        with r.when(self.mask.ne(-1)), r.set_bits(self.mask) as lane:
            self._own_bytes(buffer, lane).store(self.host(lane).load(*_unit(size)))

    def write(self, buffer: Value) -> None:
        r, adjacent, size = self.r, self.are_adjacent(), self._fixed_size
        self.before_write(buffer)
        with r.when(adjacent):
            self.host(self.mask.like(0)).store(buffer.load("i8", size * LANES))
        with r.when(~adjacent):
            self._in_order(lambda i: self.host(i).store(self._own_bytes(buffer, i).load(*_unit(size))))
        self.after_write(buffer)

    def _in_order(self, store: Callable[[Value], None]) -> None:
        """Of lanes that write one place, the last in this order stays."""
        self.r.for_lanes(self.mask, store)

    @property
    def _fixed_size(self) -> int:
        assert isinstance(self.size, int)
        return self.size


def _unit(size: int) -> tuple[str, int]:
    return (f"i{8 * size}", 0) if size <= 8 else ("i64", size // 8)


class Global(Lanes):
    def __init__(
        self, r: Routine, addresses: Value, mask: Value, size: Number, access: Access, alignment: int = 0
    ) -> None:
        """A scalar address is that of lane 0, whose size need not be known until the code runs."""
        super().__init__(r, mask, size, access)
        self.located = r.allocate(LOCATED_BYTES)
        (self.located + ADDRESSES).store(addresses.splat(LANES))
        r.launch["operands"].set(r.words)
        r.run(_locator(), self.located, mask, size, alignment or size, access)

    def host(self, lane: Value) -> Value:
        return (self.located + HOSTS + lane.to("i64") * 8).load("ptr")

    def are_adjacent(self) -> Value:
        hosts, steps = self.located + HOSTS, self.r.lane.to("i64") * self.size
        return (hosts.load("i64", LANES).eq(hosts.load("i64") + steps).mask() & self.mask).eq(-1)

    def _in_order(self, store: Callable[[Value], None]) -> None:
        self.r.for_lanes(self.mask, store, self.r.launch["reverse"].get().ne(0))

    def before_write(self, new: Value) -> None:
        self.old = self.r.allocate(self._fixed_size * LANES)
        self.old.store(new.load("i8", self._fixed_size * LANES))
        self.read(self.old)

    def after_write(self, new: Value) -> None:
        words = self._fixed_size * LANES // 8
        self.record_write(self.old, new, self.old.load("i64", words).ne(new.load("i64", words)).mask().ne(0))

    def record_write(self, old: Value, new: Value, changed: Value) -> None:
        r = self.r
        r.launch["changes"].add(changed.to("i64"))
        with r.when(r.checking):
            r.run(tracker(True), self.located, self.mask, self.size, self.access, old, new)


class Shared(Lanes):
    def __init__(
        self,
        r: Routine,
        addresses: Value,
        mask: Value,
        size: int,
        access: Access,
        any_block: bool = False,
        stamp: Value | None = None,
    ) -> None:
        super().__init__(r, mask, size, access)
        self.stamp = clocks.own_stamp(r, Queue.THREADS) if stamp is None else stamp
        offsets = shared.shared_offsets(r, addresses, size, mask, any_block)
        self.offsets, writes = r.spilled(offsets), Access.WRITE in access
        self.memory = r.block["shared" if writes else "readable"].get()
        if not writes or Access.COMPARES in access:
            shared.check(r, self.offsets, mask, size, self.stamp, access)

    def host(self, lane: Value) -> Value:
        return self.memory + (self.offsets + lane.to("i64") * 4).load("i32")

    def _in_order(self, store: Callable[[Value], None]) -> None:
        """The card stores 128 bytes a pass, and the lowest lane of a pass wins.

        That decides bits: the lanes of a fused reduction hold sums that differ by a rounding, and store them all.
        """
        r, count = self.r, min(LANES, _BYTES_A_PASS // self._fixed_size)
        with r.when(self.mask.eq(-1)):
            for number in range(LANES):
                store(self.mask.like(number ^ count - 1))
        with r.when(self.mask.ne(-1)), r.count(self.mask.like(LANES // count)) as turn:
            lanes = self.mask & self.mask.like((1 << count) - 1) << turn * count
            with r.set_bits(lanes, r.constant(1, "i1")) as lane:
                store(lane)

    def before_write(self, new: Value) -> None:
        shared.check(self.r, self.offsets, self.mask, self._fixed_size, self.stamp, self.access, new)


class _Local(Lanes):
    def __init__(self, r: Routine, addresses: Value, mask: Value, size: int, access: Access) -> None:
        super().__init__(r, mask, size, access)
        offsets, limit = addresses & 0xFFFFFFFF, r.launch["local_size"].get()
        r.fail_if(((offsets + size > limit).mask() & mask).ne(0), Status.LOCAL_OUT_OF_BOUNDS)
        start = as_number(r.warp.pointer) + r.launch["local_offset"].get()
        self.hosts = r.spilled(start + r.lane.to("i64") * limit + offsets)

    def host(self, lane: Value) -> Value:
        return as_pointer((self.hosts + lane.to("i64") * 8).load("i64"))


def lanes_in(r: Routine, space: str, operand: list[Leaf], size: int, access: Access) -> Iterator[Lanes]:
    """The access, once for each state space that it can reach; "" is the generic one. Go through all of them."""
    addresses = address_of(operand, None)
    # In shared memory, any update reads the old value.
    shared_access = access | Access.COMPARES if r.name in ("atom", "red") else access
    ways = {
        "global": lambda mask: Global(r, addresses, mask, size, access),
        "shared": lambda mask: Shared(r, addresses, mask, size, shared_access),
        "shared::cluster": lambda mask: Shared(r, addresses, mask, size, shared_access, any_block=True),
        "local": lambda mask: _Local(r, addresses, mask, size, access),
    }
    if space:
        yield ways[space](r.mask)
        return
    in_shared, in_local = (tag_of(addresses).eq(tag).mask() for tag in (SHARED_TAG, LOCAL_TAG))
    for name, lanes in (("shared::cluster", in_shared), ("local", in_local), ("global", ~(in_shared | in_local))):
        with r.when((lanes & r.mask).ne(0)):
            yield ways[name](lanes & r.mask)
