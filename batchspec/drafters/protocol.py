"""What the engine asks of a drafter."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from batchspec.batch import Accepted, Batch, Drafts, RequestRows
from batchspec.models.spec import ModelSpec


@dataclass(frozen=True)
class DraftContext:
    """The engine's state that a drafter may use."""

    rows: RequestRows  # read only
    cache: Tensor  # the drafter's own KV, under the target's page ids; empty if it keeps none


class Drafter(Protocol):
    """Both methods are captured in CUDA graphs: they never read a tensor's value on the host.

    A bad draft costs time and nothing else. No drafter can change the text.
    """

    width: int  # most drafts for one request
    depths: tuple[int, ...]  # ascending depths to choose from; their cost is taken as proportional
    branches: bool  # whether its drafts can form a tree rather than a chain
    # [kinds] the chance that a draft of each kind is accepted, given that its parent was. The
    # engine replaces these guesses with what it observes.
    priors: Tensor
    kv_spec: ModelSpec | None  # the model whose KV the engine should hold for the drafter

    def propose(self, context: DraftContext, rows: Tensor, limits: Tensor, depth: int) -> Drafts:
        """Draft up to `depth` levels under the newest token of each of `rows`.

        A request has slots for `limits` drafts; with 0, its row must not be touched.
        """
        ...

    def observe(self, context: DraftContext, batch: Batch, accepted: Accepted) -> None:
        """Follow a step, drafted or not. The rows already include the accepted tokens."""
        ...
