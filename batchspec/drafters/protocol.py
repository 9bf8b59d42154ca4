"""What the engine asks of a drafter.

`drafter=NAME` is conf/drafter/NAME.yaml, which lists the keys that it takes, and NAME.py here.
That module's `prepare(setup: DrafterConfig) -> Builder` refuses what it cannot run, before any
weights are loaded.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

from batchspec.cache.spec import KVSpec, StateView
from batchspec.core.options import DrafterOptions
from batchspec.drafters.step import Accepted, Drafts, RequestStates
from batchspec.layers.batch import Batch
from batchspec.models.protocol import Model
from batchspec.models.spec import ModelSpec
from batchspec_kernels.attention.paging import PagedKV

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

    states: Sequence[KVSpec] = ()  # what each of its own layers keeps in the cache
    draft_state_size: int = 0  # values that it carries from step to step for each request
    aux_layers: tuple[int, ...] = ()  # the target's hidden states that it reads
    target_kv_layers: int = 0  # It reads all KV of this many of the target's last layers.
    lookahead: int = 0  # A slot of its KV depends on this many later tokens.
    slots: int = 0  # Drafting writes this many KV slots after a request's root.
    tokens_per_pass: int = 1  # the most tokens of one request in one of its passes
    activation_width: int = 0  # an upper estimate of the values that a pass holds for one token
    syncs: bool = False  # Its pass waits for the device, which no CUDA graph can do.


@dataclass(frozen=True)
class DraftContext:
    """The engine's state that a drafter may read. It may write only `cache` and `draft_states`."""

    requests: RequestStates
    cache: Sequence[PagedKV]  # one for each of `needs.states`
    draft_states: Tensor  # [max_requests, needs.draft_state_size]
    target_cache: Sequence[StateView]
    aux_states: Tensor  # [tokens, needs.aux_layers, target's hidden] of the step being observed


class Drafter(Protocol):
    """Both methods are captured in CUDA graphs, so they never read a tensor's value on the host.

    A bad draft costs time and nothing else. No drafter can change the text.
    """

    max_drafts: int  # for one request
    depths: tuple[int, ...]  # ascending depths to choose from, whose cost is taken as proportional
    branches: bool  # Its drafts can form a tree rather than a chain.
    # Each request gets this many proposals, and the engine takes the likeliest. All proposers but
    # the first cost next to nothing and ignore the depth. At depth 0, they alone propose.
    num_proposers: int
    # [buckets] A draft in each confidence bucket is accepted with this probability, if its parent
    # was. The engine replaces these guesses with what it observes.
    priors: Tensor
    needs: DrafterNeeds

    def propose(
        self, context: DraftContext, req_indices: Tensor, limits: Tensor, depth: int
    ) -> Drafts:
        """Drafts up to `depth` levels under the newest token of each of `req_indices`.

        A request has `limits` slots after its root. With 0, its state must not be touched. The
        result has a row for each proposer of each request, with a request's rows together.
        """
        ...

    def observe(self, context: DraftContext, batch: Batch, accepted: Accepted) -> None:
        """Follows every step, drafted or not. The requests already hold the accepted tokens."""
        ...


Builder = Callable[[Model], Drafter]  # It is given the loaded target.


def needs_of(drafter: Drafter | None) -> DrafterNeeds:
    return drafter.needs if drafter else DrafterNeeds()
