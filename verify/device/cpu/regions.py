"""Which memory a launch may touch: one region for each tensor, and the shadows that the race detector keeps."""

import ctypes
import mmap
from dataclasses import dataclass

import numpy as np
import torch

from verify.device.cpu.native.races import SHADOW_BYTES
from verify.device.cpu.native.state import (
    CONSTANTS_TAG,
    FIRST_TENSOR_TAG,
    LOCAL_TAG,
    MAX_GAP_AXES,
    PARAMETERS_TAG,
    TAG_SHIFT,
    Region,
    tag_of,
)
from verify.device.faults import NotModelled

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


def sparse_memory(size: int) -> np.ndarray:
    """Zeroed bytes that cost nothing until they are touched."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    return np.frombuffer(mmap.mmap(-1, max(size, 1), flags), np.uint8)


@dataclass(frozen=True)
class View:
    """Where a tensor lies. Strides count elements."""

    host: int
    item_size: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "View":
        return cls(tensor.data_ptr(), tensor.element_size(), tuple(tensor.shape), tensor.stride())

    @property
    def size(self) -> int:
        """Bytes from the first element to the end of the last."""
        last = sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else (last + 1) * self.item_size

    def gaps(self) -> tuple[int, list[tuple[int, int]]]:
        """The bytes in a dense run, and the byte stride and length of each axis that repeats it, widest first.

        There are no axes if the view is dense, or if its elements overlap and a byte has no one owner.
        """
        run = span = self.item_size
        axes: list[tuple[int, int]] = []
        for stride, length in sorted(zip(self.strides, self.shape, strict=True)):
            stride *= self.item_size
            if length < 2 or not stride:
                continue
            if stride < span:
                return 0, []
            if stride == run and not axes:
                run *= length
            else:
                axes.insert(0, (stride, length))
            span += (length - 1) * stride
        return (run, axes) if len(axes) <= MAX_GAP_AXES else (0, [])


class Regions:
    def __init__(self) -> None:
        self._tags: dict[View, int] = {}
        self._names: list[str] = []
        self._alive: list[torch.Tensor] = []

    def add(self, name: str, tensor: torch.Tensor) -> int:
        """The address that the kernel is given for the tensor."""
        view = View.of(tensor)
        if view not in self._tags:
            if view.size and (tensor.storage_offset() * view.item_size + view.size > tensor.untyped_storage().nbytes()):
                raise ValueError(f"The tensor passed as `{name}` reaches past the end of its storage.")
            if FIRST_TENSOR_TAG + len(self._tags) >= LOCAL_TAG:
                raise NotModelled(f"The CPU device cannot follow more than {len(self._tags)} tensors in one launch.")
            self._tags[view] = FIRST_TENSOR_TAG + len(self._tags)
            self._names.append(name)
            self._alive.append(tensor)
        return self._start(view)

    def _start(self, view: View) -> int:
        return (self._tags[view] << TAG_SHIFT) + view.host % 4096

    def find(self, address: int) -> tuple[str, View, int] | None:
        """The argument that an address derives from, and the offset into it in bytes."""
        index = tag_of(address) - FIRST_TENSOR_TAG
        if not 0 <= index < len(self._names):
            return None
        view = list(self._tags)[index]
        return self._names[index], view, address - self._start(view)

    def table(self, parameters: np.ndarray, constants: np.ndarray) -> ctypes.Array[Region]:
        table = (Region * (FIRST_TENSOR_TAG + len(self._tags)))()
        for tag, data in ((PARAMETERS_TAG, parameters), (CONSTANTS_TAG, constants)):
            table[tag] = Region(host=data.ctypes.data, start=tag << TAG_SHIFT, size=data.size)
        for view, tag in self._tags.items():
            region = table[tag]
            region.host, region.start, region.size = view.host, self._start(view), view.size
            region.run, axes = view.gaps()
            region.axes = len(axes)
            for axis, (stride, length) in enumerate(axes):
                region.strides[axis], region.sizes[axis] = stride, length
        return table

    def lay_out_shadows(self, table: ctypes.Array[Region], smallest_access: int) -> tuple[dict[int, int], int]:
        """Each tag's offset in the shadow memory, and the bytes needed. Tensors that overlap share their shadows."""
        groups: list[list[View]] = []
        end = 0
        for view in sorted((view for view in self._tags if view.size), key=lambda view: view.host):
            if view.host >= end:
                groups.append([])
            groups[-1].append(view)
            end = max(end, view.host + view.size)
        offsets, used = {}, 0
        for group in groups:
            granule = min(8, smallest_access, *(view.item_size for view in group))
            for view in group:
                table[self._tags[view]].granule_shift = granule.bit_length() - 1
                offsets[self._tags[view]] = used + (view.host - group[0].host) // granule * SHADOW_BYTES
            used += (max(view.host + view.size for view in group) - group[0].host) // granule * SHADOW_BYTES + 64
        return offsets, used
