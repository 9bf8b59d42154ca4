"""The sizes that one engine is built for, chosen from the settings and the free memory."""

import math
from dataclasses import dataclass

import psutil
import torch

from batchspec.core.errors import BatchspecError
from batchspec.device.padding import PART_ROWS
from batchspec.drafters.protocol import Drafter, DrafterNeeds, needs_of
from batchspec.models.protocol import Model
from batchspec.models.spec import ModelSpec
from batchspec_kernels.attention.paging import PAGE_SIZE, pages_for
from batchspec_kernels.attention.plan import PARTIAL_TOKENS

_GIB = 2**30
_AUTO_REQUESTS = {"cuda": 1024, "cpu": 64}
_AUTO_STEP_TOKENS = {"cuda": 2048, "cpu": 512}
_AUTO_FIXED_TOKENS = 8192  # in a step; wide fixed drafts lower the automatic request count
_CPU_CACHE_BYTES = 4 * _GIB


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None means automatic. No setting here changes the text."""

    max_requests: int | None = None
    kv_cache_tokens: int | None = None
    step_tokens: int | None = None
    overlap: bool | None = None  # plan a step while the one before runs; automatic on a GPU
    graphs: bool | None = None  # replay CUDA graphs; automatic on a GPU


@dataclass(frozen=True)
class Limits:
    requests: int
    pages: int
    context: int  # the model's: prompt and output together
    step_tokens: int  # prefill fills a step up to here
    max_drafts: int  # most drafts for one request
    fixed_drafts: int  # drafts that every request is guaranteed room for in a step
    draft_slots: int = 0  # that the drafter writes after a request's root
    lookahead: int = 0  # tokens after a page that the drafter's KV in it depends on

    @property
    def lookahead_slots(self) -> int:
        """Slots after its root that a request may need in a step."""
        return max(self.max_drafts, self.draft_slots)

    @property
    def length(self) -> int:
        """The longest request that fits, the newest token needing no slot."""
        return min(self.context, self.pages * PAGE_SIZE + 1)

    @property
    def min_prefill(self) -> int:
        """Room that prefill gets even when decoding fills the step."""
        return -(-self.step_tokens // 4)

    @property
    def batch_tokens(self) -> int:
        return max(self.step_tokens, self.requests * (1 + self.fixed_drafts) + self.min_prefill)


def choose_limits(
    settings: Settings, target: Model, drafter: Drafter | None, fixed_drafts: bool
) -> Limits:
    """Call it once all weights are loaded: the KV cache takes what they leave."""
    kind, max_drafts = target.device.type, drafter.max_drafts if drafter else 0
    needs = needs_of(drafter)
    fixed = max_drafts if fixed_drafts else 0
    auto_requests = min(_AUTO_REQUESTS[kind], _AUTO_FIXED_TOKENS // (1 + fixed))

    def with_pages(pages: int) -> Limits:
        return Limits(
            requests=settings.max_requests or auto_requests,
            pages=pages,
            context=target.spec.context,
            step_tokens=settings.step_tokens or _AUTO_STEP_TOKENS[kind],
            max_drafts=max_drafts,
            fixed_drafts=fixed,
            draft_slots=needs.slots,
            lookahead=needs.lookahead,
        )

    specs = [target.spec] + ([needs.kv_spec] if needs.kv_spec else [])
    page_bytes = sum(
        math.prod(spec.cache_shape(1)) * spec.cache_dtype(target.dtype).itemsize for spec in specs
    )
    if kind == "cuda":
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info(target.device)[0]
        spare = int(0.96 * free) - _working_bytes(with_pages(free // page_bytes), target, needs)
        auto_bytes = spare
    else:
        spare = psutil.virtual_memory().available
        one_context = pages_for(target.spec.context) * page_bytes
        auto_bytes = min(spare // 2, max(_CPU_CACHE_BYTES, one_context))

    if settings.kv_cache_tokens is None:
        useful = with_pages(0).requests * pages_for(target.spec.context)
        pages = min(auto_bytes // page_bytes, 2 * useful)
    else:
        pages = pages_for(settings.kv_cache_tokens)
    if pages < 1:
        raise BatchspecError(
            f"{target.spec.name} leaves no memory on {target.device} for a KV cache; "
            "lower engine.max_requests, or use a smaller model or a larger card"
        )
    if pages * page_bytes > spare:
        raise BatchspecError(
            f"engine.kv_cache_tokens={settings.kv_cache_tokens} needs "
            f"{pages * page_bytes / _GIB:.1f} GiB, but {target.device} has "
            f"{max(spare, 0) / _GIB:.1f} GiB to spare"
        )
    return with_pages(pages)


def _working_bytes(limits: Limits, target: Model, needs: DrafterNeeds) -> int:
    """An upper estimate of GPU memory that is neither weights nor KV."""
    spec, size = target.spec, target.dtype.itemsize
    activations = limits.batch_tokens * _token_values(spec)
    if needs.kv_spec:
        drafted = max(limits.batch_tokens, limits.requests * needs.tokens_per_pass)
        activations = max(activations, drafted * _token_values(needs.kv_spec))
    activations = (activations + 3 * limits.batch_tokens * len(needs.taps) * spec.hidden) * size
    nodes = max(limits.batch_tokens, 2 * limits.requests * needs.tokens_per_pass)
    logits = min(nodes, PART_ROWS * (2 if needs.kv_spec else 1)) * spec.vocab * size
    logits *= 2 if spec.wrapped else 1  # some models scale or cap them, out of place
    rows = limits.requests * (limits.length * 5 + limits.max_drafts * 128)
    pieces = PARTIAL_TOKENS * spec.heads * spec.head_dim * 4
    # Twice, for the allocator's fragments; and room for graphs, kernels and cuBLAS.
    return 2 * (activations + logits + pieces) + rows + _GIB


def _token_values(spec: ModelSpec) -> int:
    attention = (2 * spec.heads + 2 * spec.kv_heads) * spec.head_dim
    mlp = 3 * spec.intermediate
    if experts := spec.experts:
        mlp = max(mlp, experts.active * (2 * experts.intermediate + spec.hidden))
    return mlp + 5 * spec.hidden + attention
