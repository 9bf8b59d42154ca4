"""How the layers' pages lie in one buffer, so that all of them share one budget of bytes.

The buffer is a grid of planes by blocks. A block is one column of the grid, and is the unit that
is allocated. Layers with the same window form a group, and keep and free their pages together.
A group's page takes as many blocks as its layers need, and each of those blocks has a page table.

For example, Gemma 3 4B has 5 full and 29 sliding layers. With 5 planes, a page of the full group
is one block and a page of the sliding group is six, so any free block can serve either group.
A model with one kind of layer has one group and one table, and a plane for each layer.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from batchspec.cache.spec import KVSpec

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
class CacheLayout:
    groups: tuple[CacheGroup, ...]  # The group without a window comes first.
    placements: tuple[Placement, ...]  # one for each layer
    planes: int
    plane_bytes: int  # of one block in one plane

    @classmethod
    def of(cls, specs: Sequence[KVSpec]) -> "CacheLayout":
        plane_bytes = max(spec.page_bytes for spec in specs)
        cells = {
            window: _pack(specs, window, plane_bytes)
            for window in sorted({spec.window for spec in specs})
        }
        planes = _count_planes([len(group) for group in cells.values()])
        groups: list[CacheGroup] = []
        placed: dict[int, Placement] = {}
        for window, group in cells.items():
            first = groups[-1].tables.stop if groups else 0
            groups.append(CacheGroup(window, range(first, first - (-len(group) // planes))))
            for index, layers in enumerate(group):
                (table, plane), offset = divmod(index, planes), 0
                for layer in layers:
                    placed[layer] = Placement(specs[layer], first + table, plane, offset)
                    offset += specs[layer].page_bytes
        return cls(tuple(groups), tuple(placed[i] for i in range(len(specs))), planes, plane_bytes)

    @property
    def block_bytes(self) -> int:
        return self.planes * self.plane_bytes

    @property
    def tables(self) -> int:
        """The number of page tables, which is also the blocks that a page of every group takes."""
        return self.groups[-1].tables.stop


def _pack(specs: Sequence[KVSpec], window: int, plane_bytes: int) -> list[list[int]]:
    """Puts a group's layers into cells of one plane's width, the widest layers first."""
    layers = [layer for layer, spec in enumerate(specs) if spec.window == window]
    cells: list[list[int]] = []
    for layer in sorted(layers, key=lambda layer: -specs[layer].page_bytes):
        for cell in cells:
            if sum(specs[other].page_bytes for other in (*cell, layer)) <= plane_bytes:
                cell.append(layer)
                break
        else:
            cells.append([layer])
    return cells


def _count_planes(cells: Sequence[int]) -> int:
    """Returns the most planes at which every group nearly fills its blocks."""
    return max(
        planes
        for planes in range(1, min(cells) + 1)
        if all(-count % planes <= _MOST_WASTE * count for count in cells)
    )
