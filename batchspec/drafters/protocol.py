"""What the engine asks of a drafter.

`drafter=NAME` is conf/drafter/NAME.yaml, which lists the keys that it takes, and NAME.py here,
whose `prepare(brief: Brief) -> Builder` refuses what it cannot run without loading anything.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

from batchspec.core.options import DrafterOptions
from batchspec.layers.batch import Accepted, Batch, Drafts, RequestStates
from batchspec.models.protocol import Model
from batchspec.models.spec import ModelSpec

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class DrafterConfig:
    """What is known before the target is loaded."""

    options: DrafterOptions
    target: ModelSpec
    tokenizer: "PreTrainedTokenizerBase"  # the target's


@dataclass(frozen=True, kw_only=True)
class DrafterNeeds:
    """What the engine holds and reserves for a drafter."""

    kv_spec: ModelSpec | None = None  # the model whose KV it keeps
    taps: tuple[int, ...] = ()  # the target's hidden states that it reads
    features: int = 0  # values that it keeps for each request between steps
    lookahead: int = 0  # later tokens that a slot of its KV depends on
    slots: int = 0  # after a request's root, written while drafting; counts if above the width
    tokens_per_pass: int = 1  # of one request in its largest pass


@dataclass(frozen=True)
class DraftContext:
    """The engine's state that a drafter may use. Only `cache` and `features` are its to write."""

    requests: RequestStates
    cache: Tensor  # the drafter's own KV, under the target's page ids; empty if it keeps none
    features: Tensor  # [max_requests, needs.features]
    target_cache: Tensor
    taps: Tensor  # [tokens, needs.taps, target's hidden] of the step being observed


class Drafter(Protocol):
    """Both methods are captured in CUDA graphs: they never read a tensor's value on the host.

    A bad draft costs time and nothing else. No drafter can change the text.
    """

    max_drafts: int  # most drafts for one request
    depths: tuple[int, ...]  # ascending depths to choose from; their cost is taken as proportional
    branches: bool  # whether its drafts can form a tree rather than a chain
    # Proposals for each request, of which the engine takes the likeliest. All but the first cost
    # next to nothing and come whole at any depth; at depth 0 they come alone.
    num_proposers: int
    # [kinds] the chance that a draft of each kind is accepted, given that its parent was. The
    # engine replaces these guesses with what it observes.
    priors: Tensor
    needs: DrafterNeeds

    def propose(
        self, context: DraftContext, req_indices: Tensor, limits: Tensor, depth: int
    ) -> Drafts:
        """Draft up to `depth` levels under the newest token of each of `req_indices`.

        A request has `limits` slots after its root; with 0, its row must not be touched. The
        result has a line for each rival of each request, a request's lines together.
        """
        ...

    def observe(self, context: DraftContext, batch: Batch, accepted: Accepted) -> None:
        """Follow a step, drafted or not. The rows already include the accepted tokens."""
        ...


Builder = Callable[[Model], Drafter]  # given the loaded target


def needs_of(drafter: Drafter | None) -> DrafterNeeds:
    return drafter.needs if drafter else DrafterNeeds()
