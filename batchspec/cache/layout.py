"""How the layers' pages lie in one buffer, so that all of them share one budget of bytes.

The buffer is a grid of planes by blocks. A block is one column of the grid, and is the unit that
is allocated. Layers with the same window form a group, and keep and free their pages together.
A group's page takes as many blocks as its layers need, and each of those blocks has a page table.

For example, Gemma 3 4B has 5 full and 29 sliding layers. With 5 planes, a page of the full group
is one block and a page of the sliding group is six, so any free block can serve either group.
A model with one kind of layer has one group and one table, and a plane for each layer.

The states of a request's recurrent layers lie one after another in as many blocks as they need.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from batchspec.cache.spec import KVSpec, StateSpec
from batchspec_kernels.recurrent.state import RecurrentSpec

_MOST_WASTE = 0.1  # of a group's page. Fewer planes waste less, but need more page tables.


@dataclass(frozen=True)
class CacheGroup:
    window: int  # 0 if its pages are never freed
    tables: range  # one page table for each block of a page


@dataclass(frozen=True)
class Placement:
    """Where one layer's share of a page lies."""

    spec: KVSpec
    table: int
    plane: int
    offset: int  # in bytes. Narrow layers share a plane.


@dataclass(frozen=True)
class StatePlacement:
    spec: RecurrentSpec
    offset: int  # in bytes, among the recurrent states of one request


@dataclass(frozen=True)
class CacheLayout:
    groups: tuple[CacheGroup, ...]  # The group without a window comes first.
    placements: tuple[Placement | StatePlacement, ...]  # one for each layer
    planes: int
    plane_bytes: int  # of one block in one plane
    state_blocks: int  # that the recurrent states of one request take

    @classmethod
    def of(cls, layers: Sequence[StateSpec]) -> "CacheLayout":
        """At least one layer must have KV."""
        placed: dict[int, Placement | StatePlacement] = {}
        specs, state_bytes, alignment = {}, 0, 1
        for layer, spec in enumerate(layers):
            if isinstance(spec, KVSpec):
                specs[layer] = spec
            else:
                placed[layer] = StatePlacement(spec, state_bytes)
                state_bytes += spec.offsets()["end"]
                alignment = math.lcm(alignment, 2 * spec.alignment)  # A plane has two halves.
        widest = max(spec.page_bytes for spec in specs.values())
        plane_bytes = widest + -widest % alignment
        shelves = {
            window: _pack(specs, window, plane_bytes)
            for window in sorted({spec.window for spec in specs.values()})
        }
        planes = _count_planes([len(group) for group in shelves.values()])
        groups: list[CacheGroup] = []
        for window, group in shelves.items():
            first = groups[-1].tables.stop if groups else 0
            groups.append(CacheGroup(window, range(first, first - (-len(group) // planes))))
            for index, shelf in enumerate(group):
                (table, plane), offset = divmod(index, planes), 0
                for layer in shelf:
                    placed[layer] = Placement(specs[layer], first + table, plane, offset)
                    offset += specs[layer].page_bytes
        placements = tuple(placed[layer] for layer in range(len(layers)))
        state_blocks = -(-state_bytes // (planes * plane_bytes))
        return cls(tuple(groups), placements, planes, plane_bytes, state_blocks)

    @property
    def block_bytes(self) -> int:
        return self.planes * self.plane_bytes

    @property
    def tables(self) -> int:
        """The number of page tables, which is also the blocks that a page of every group takes."""
        return self.groups[-1].tables.stop


def _pack(specs: Mapping[int, KVSpec], window: int, plane_bytes: int) -> list[list[int]]:
    """Puts a group's layers on shelves of one plane's width, the widest layers first."""
    layers = [layer for layer, spec in specs.items() if spec.window == window]
    shelves: list[list[int]] = []
    for layer in sorted(layers, key=lambda layer: -specs[layer].page_bytes):
        for shelf in shelves:
            if sum(specs[other].page_bytes for other in (*shelf, layer)) <= plane_bytes:
                shelf.append(layer)
                break
        else:
            shelves.append([layer])
    return shelves


def _count_planes(shelves: Sequence[int]) -> int:
    """Returns the most planes at which every group nearly fills its blocks."""
    return max(
        planes
        for planes in range(1, min(shelves) + 1)
        if all(-count % planes <= _MOST_WASTE * count for count in shelves)
    )
