"""Reads the modules that a checkpoint stores in 4 bits."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from batchspec.core.errors import BatchspecError
from batchspec.layers.linear.base import LinearSpec
from batchspec.layers.linear.layouts import MXFP4, Layout, Role
from batchspec.layers.split import Rows
from batchspec.layers.weights import WeightLoader, row_slices
from batchspec_kernels.gemm.packed import (
    FRAGMENT_OUTPUTS,
    GROUPS,
    MXFP4_LARGEST_SCALE,
    SYMMETRIC_ZERO,
    Packed,
    nibble_pairs,
    nibbles,
    pack_codes,
    pack_scales,
)

_REPACKED_WEIGHTS = 2**26  # at a time, which bounds the memory that repacking takes


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """What a checkpoint's config says about all its 4-bit modules."""

    layout: Layout
    group: int | None  # inputs that share a scale; None for all of them
    symmetric: bool  # Every zero is 8, whether the checkpoint stores it or not.
    act_order: bool = False  # The groups need not be runs of inputs.

    def expect(
        self,
        weights: WeightLoader,
        module: str,
        shape: tuple[int, int],
        take: Callable[[Role, Tensor], None],
    ) -> None:
        """Declares a module's tensors, and has `take` called with each once it is decoded."""
        kept = weights.kept.get(f"{module}.weight")
        needed = {"zeros": not self.symmetric, "groups": self.act_order}
        for role, part in self.layout.items():
            name = f"{module}.{part.suffix}"
            load = partial(self._load, weights, name, role, shape, kept, take)
            weights.expect(name, load, required=needed.get(role, True))
        # AutoGPTQ gave a bias of zeros to the modules that have none.
        if (bias := f"{module}.bias") not in weights.missing:
            weights.expect(bias, partial(_require_zeros, weights.model, bias), required=False)

    def groups_of(self, inputs: int, device: torch.device) -> Tensor:
        """Returns each input's group, for groups that are runs of inputs."""
        return torch.arange(inputs, dtype=torch.int32, device=device) // (self.group or inputs)

    def _load(
        self,
        weights: WeightLoader,
        name: str,
        role: Role,
        shape: tuple[int, int],
        kept: Rows | None,  # `shape` is that of these rows.
        take: Callable[[Role, Tensor], None],
        tensor: Tensor,
    ) -> None:
        (outputs, inputs), part, where = shape, self.layout[role], f"{weights.model}: {name}"
        groups = -(-inputs // (self.group or inputs))
        implied = part.shape(kept.total if kept else outputs, inputs, groups)
        if tensor.shape != implied:
            raise BatchspecError(
                f"{where} has shape {list(tensor.shape)}, but the config implies {list(implied)}"
            )
        is_float = tensor.is_floating_point() and tensor.element_size() > 1
        if not (tensor.dtype == part.dtype if part.dtype else is_float):
            raise BatchspecError(f"{where} is {tensor.dtype}, not {part.dtype or 'a wide float'}")
        for axis, size in enumerate(part.shape(outputs, inputs, groups)):
            if kept and size != implied[axis]:
                tensor = kept.take(tensor, axis).contiguous()
        values = part.decode(tensor.to(weights.device))
        if role == "groups":
            if not torch.equal(values.sort().values, self.groups_of(inputs, values.device)):
                raise BatchspecError(f"{where} does not form groups of {self.group or inputs}")
        elif role == "zeros" and self.symmetric:
            if (values[:outputs] != SYMMETRIC_ZERO).any():
                raise BatchspecError(f"{where} is not symmetric, although the config says so")
            return
        elif role == "scales" and self.layout is MXFP4 and values.max() > MXFP4_LARGEST_SCALE:
            raise BatchspecError(f"{where} has a scale above 2**{MXFP4_LARGEST_SCALE - 127}")
        take(role, values if role == "groups" else values[:outputs])


def _require_zeros(model: str, name: str, tensor: Tensor) -> None:
    if tensor.any():
        raise BatchspecError(f"{model} has a tensor that its config does not explain: {name}")


def expect_widened(scheme: Scheme, weights: WeightLoader, module: str, destination: Tensor) -> None:
    """Fills a dense weight from a module in 4 bits, in place of the tensor that it declared."""
    outputs, inputs = destination.shape
    parts: dict[Role, Tensor] = {}

    def fill() -> None:
        groups = parts.get("groups", scheme.groups_of(inputs, destination.device))
        zeros = SYMMETRIC_ZERO if scheme.symmetric else parts["zeros"][:, groups]
        destination.copy_(parts["codes"]).sub_(zeros)
        destination.mul_(parts["scales"].to(destination)[:, groups])

    weights.withdraw(f"{module}.weight")
    scheme.expect(weights, module, (outputs, inputs), parts.__setitem__)
    weights.after_loading(fill)


class PackedLoader:
    """Allocates a layer's packed weight and bias, and fills them without a second copy.

    A checkpoint's tensors come in any order. Each is written to the weight's own memory, a row for
    each output, and once all have come the rows are repacked in place.
    """

    def __init__(self, scheme: Scheme, spec: LinearSpec, weights: WeightLoader) -> None:
        self._scheme, self._spec, self._model = scheme, spec, weights.model
        outputs, inputs = sum(spec.outputs.values()), spec.inputs
        group, fragments = min(scheme.group or GROUPS[-1], GROUPS[-1]), outputs // FRAGMENT_OUTPUTS
        groups = -(-inputs // group)
        if scheme.layout is MXFP4:
            scales = weights.empty(fragments, groups // 2, FRAGMENT_OUTPUTS, 2, dtype=torch.uint8)
        else:
            scales = weights.empty(fragments, groups, 2 - scheme.symmetric, FRAGMENT_OUTPUTS)
        self.packed = Packed(weights.empty(fragments, 2 * inputs, dtype=torch.int32), scales, group)
        self.bias = weights.empty(outputs) if spec.bias else None
        self.order: Tensor | None = None  # With act-order, the inputs sorted by group.
        self._codes = self.packed.words.view(torch.uint8).view(outputs, inputs // 2)
        self._scales = scales.view(outputs, -1, groups)  # and any zeros
        self._shuffled: dict[str, Tensor] = {}  # each input's group, by module with act-order
        for module, rows in self._rows():
            if self.bias is not None:
                weights.expect_into(f"{module}.bias", self.bias[rows])
            shape = (spec.outputs[module], inputs)
            scheme.expect(weights, module, shape, partial(self._take, module, rows))

    def _rows(self) -> Iterator[tuple[str, slice]]:
        for index, (module, rows) in enumerate(row_slices(self._spec.outputs)):
            if self._spec.activation:  # The rows of a gate alternate with those of its up.
                size, is_up = rows.stop - rows.start, index % 2
                first = rows.start - size * is_up
                rows = slice(first + is_up, first + 2 * size, 2)
            yield module, rows

    def _take(self, module: str, rows: slice, role: Role, values: Tensor) -> None:
        runs = self._scheme.groups_of(self._spec.inputs, values.device)
        if role == "codes":
            self._codes[rows] = nibble_pairs(values)
        elif role != "groups":  # A group that is larger than the kernels' is repeated.
            self._scales[rows, int(role == "zeros")] = values[:, runs[:: self.packed.group]]
        elif not torch.equal(values, runs):
            self._shuffled[module] = values

    def finish(self) -> None:
        """Call it once all tensors have come."""
        self._sort_inputs()
        step = max(1, _REPACKED_WEIGHTS // self._spec.inputs // FRAGMENT_OUTPUTS) * FRAGMENT_OUTPUTS
        for start in range(0, self.packed.outputs, step):
            rows, part = slice(start, start + step), self.packed.rows(start, start + step)
            codes = nibbles(self._codes[rows])
            part.words.copy_(pack_codes(codes if self.order is None else codes[:, self.order]))
            part.scales.copy_(pack_scales(*self._scales[rows].clone().unbind(1)))

    def _sort_inputs(self) -> None:
        if not self._shuffled:
            return
        first, groups = next(iter(self._shuffled.items()))
        if self._spec.routed:
            raise act_order_in_experts(self._model)
        for module in self._spec.outputs:
            if module not in self._shuffled or not torch.equal(self._shuffled[module], groups):
                raise BatchspecError(
                    f"{self._model}: {first} and {module} run as one matmul, so their act-order "
                    "(g_idx) must be the same"
                )
        self.order = groups.argsort(stable=True)


def act_order_in_experts(model: str) -> BatchspecError:
    return BatchspecError(f"{model}: act-order (desc_act, g_idx) is not supported in experts")
