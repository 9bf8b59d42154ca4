"""Strict loading: layers declare the tensors that they need, and a checkpoint fills them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from batchspec.core.errors import BatchspecError
from batchspec.layers.split import Rows


def row_slices(sizes: Mapping[str, int]) -> Iterator[tuple[str, slice]]:
    """Yields each name with its rows in a tensor that stacks all of them."""
    start = 0
    for name, size in sizes.items():
        yield name, slice(start, start + size)
        start += size


class WeightLoader:
    """On the meta device it takes no memory, and so gives a model's outline."""

    def __init__(self, model: str, dtype: torch.dtype, device: torch.device) -> None:
        self.model, self.dtype, self.device = model, dtype, device
        self.nbytes = 0  # of all that has been allocated
        self.missing: set[str] = set()  # declared tensors that no checkpoint has given yet
        self._loaders: dict[str, Callable[[Tensor], None]] = {}
        self._ignored = {"rotary_emb.inv_freq"}  # Older checkpoints store this derived buffer.
        self._callbacks: list[Callable[[], None]] = []
        self.kept: dict[str, Rows] = {}  # A loader gets only these rows of the tensors named here.

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        self.nbytes += tensor.nbytes
        return tensor

    def tensor(self, name: str, rows: int, *trailing: int) -> Tensor:
        return self.stacked({name: rows}, *trailing)

    def stacked(self, rows: Mapping[str, int], *trailing: int, padding: int = 0) -> Tensor:
        """Returns one tensor that holds the rows of each named tensor in turn, then zero rows."""
        whole = self.empty(sum(rows.values()) + padding, *trailing)
        if padding:
            whole[-padding:] = 0
        for name, own in row_slices(rows):
            self.expect(name, partial(self.copy, name, whole, own))
        return whole

    def expect_into(self, name: str, destination: Tensor) -> None:
        self.expect(name, partial(self.copy, name, destination, slice(None)))

    def expect(self, name: str, load: Callable[[Tensor], None], required: bool = True) -> None:
        self._loaders[name] = load
        if required:
            self.missing.add(name)

    def withdraw(self, name: str) -> None:
        """Undoes `expect`, for a tensor that the checkpoint gives in another form."""
        del self._loaders[name]
        self.missing.remove(name)

    def ignore(self, suffixes: Iterable[str]) -> None:
        self._ignored.update(suffixes)

    def after_loading(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)

    def check(self, name: str, tensor: Tensor, part: Tensor) -> None:
        """Refuses a checkpoint's tensor that cannot fill `part`."""
        if tensor.shape != part.shape:
            raise BatchspecError(
                f"{self.model}: {name} has shape {list(tensor.shape)}, "
                f"but the config implies {list(part.shape)}"
            )
        quantized = not tensor.is_floating_point() or tensor.element_size() < 2
        if quantized and tensor.dtype != part.dtype:
            raise BatchspecError(
                f"{self.model}: {name} is quantized ({tensor.dtype}): not supported"
            )

    def copy(self, name: str, whole: Tensor, rows: slice, tensor: Tensor) -> None:
        self.check(name, tensor, part := whole[rows])
        part.copy_(tensor)

    def load(self, tensors: Iterable[tuple[str, Tensor]], optional: Iterable[str] = ()) -> None:
        """Copies the tensors in one at a time, so that the host never holds the whole model."""
        ignored = tuple(self._ignored)
        for name, tensor in tensors:
            if name in self._loaders:
                self._loaders[name](self._own_rows(name, tensor))
                self.missing.discard(name)
            elif not name.endswith(ignored):
                raise BatchspecError(
                    f"{self.model} has a tensor that its config does not explain: {name}"
                )
        self.require(self.missing - set(optional))
        for callback in self._callbacks:
            callback()
        # These refer to the loader itself. They would keep replaced tensors alive in a cycle.
        self._loaders.clear()
        self._callbacks.clear()

    def _own_rows(self, name: str, tensor: Tensor) -> Tensor:
        if (rows := self.kept.get(name)) is None:
            return tensor
        if tensor.shape[:1] != (rows.total,):
            raise BatchspecError(
                f"{self.model}: {name} has shape {list(tensor.shape)}, "
                f"but the config implies {rows.total} rows"
            )
        return rows.take(tensor)

    def require(self, names: set[str]) -> None:
        if missing := names & self.missing:
            raise BatchspecError(
                f"{self.model} lacks {len(missing)} tensors, such as {min(missing)}"
            )
