"""The sizes that one engine is built for, chosen from the settings and the free memory."""

from dataclasses import dataclass, replace
from functools import cached_property

import psutil
import torch

from batchspec.cache.footprint import Footprint
from batchspec.cache.layout import CacheLayout
from batchspec.cache.spec import KVSpec
from batchspec.core.errors import BatchspecError
from batchspec.device.padding import PART_ROWS
from batchspec.drafters.protocol import Drafter, DrafterNeeds, needs_of
from batchspec.models.protocol import Model
from batchspec_kernels.attention.paging import PAGE_SIZE, pages_for
from batchspec_kernels.attention.plan import PARTIAL_TOKENS
from batchspec_kernels.attention.tiles import shares_prefixes
from batchspec_kernels.device import is_hopper

_GIB = 2**30
_AUTO_REQUESTS = {"cuda": 1024, "cpu": 64}
_AUTO_STEP_TOKENS = {"cuda": 2048, "cpu": 512}
_AUTO_FIXED_TOKENS = 8192  # in a step. Many fixed drafts lower the automatic request count.
_CPU_CACHE_BYTES = 4 * _GIB


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None means automatic. No setting here changes the text."""

    max_requests: int | None = None
    kv_cache_tokens: int | None = None
    step_tokens: int | None = None
    overlap: bool | None = None  # A step is planned while the one before runs, as on a GPU.
    graphs: bool | None = None  # Steps replay CUDA graphs, as on a GPU.
    share_prefixes: bool | None = None  # Attention reads a shared prefix once, as on Hopper.


@dataclass(frozen=True, kw_only=True)
class Limits:
    requests: int
    cache: CacheLayout  # of the target's layers, then the drafter's
    blocks: int
    context: int  # the model's, for the prompt and the output together
    step_tokens: int  # Prefill fills a step up to here.
    max_drafts: int  # for one request
    fixed_drafts: int  # Every request is guaranteed room for this many drafts in a step.
    draft_slots: int = 0  # The drafter writes this many KV slots after a request's root.
    lookahead: int = 0  # The drafter's KV in a page depends on this many tokens after it.
    shares_prefixes: bool = False

    @property
    def lookahead_slots(self) -> int:
        """The KV slots after its root that a request may need in a step."""
        return max(self.max_drafts, self.draft_slots)

    @cached_property
    def footprint(self) -> Footprint:
        """A step adds a chunk of prefill, or its own drafts and those of the step in flight."""
        decoding = 2 * (1 + self.max_drafts) + self.lookahead_slots
        return Footprint(self.cache, self.lookahead + max(self.step_tokens, decoding))

    @cached_property
    def length(self) -> int:
        """The length of the longest request that fits. Its newest token needs no slot."""
        return self.footprint.most_slots(self.blocks, self.context - 1) + 1

    @property
    def cache_tokens(self) -> int:
        """The cache holds this many tokens in every layer. Windows let requests be longer."""
        return (self.blocks - 2 * self.cache.state_blocks) // self.cache.tables * PAGE_SIZE

    @property
    def min_prefill(self) -> int:
        """Prefill gets this many tokens even when decoding fills the step."""
        return -(-self.step_tokens // 4)

    @property
    def batch_tokens(self) -> int:
        return max(self.step_tokens, self.requests * (1 + self.fixed_drafts) + self.min_prefill)


def choose_limits(
    settings: Settings,
    target: Model,
    drafter: Drafter | None,
    fixed_drafts: bool,
    others_free: int | None = None,
) -> Limits:
    """Call it once all weights are loaded: the KV cache takes what they leave.

    `others_free` is the least free memory of any other rank, whose cache will be as large.
    """
    kind, needs = target.device.type, needs_of(drafter)
    max_drafts = drafter.max_drafts if drafter else 0
    fixed = max_drafts if fixed_drafts else 0
    auto_requests = min(_AUTO_REQUESTS[kind], _AUTO_FIXED_TOKENS // (1 + fixed))
    # Hopper is the only GPU on which sharing is known to keep the bits.
    shares = (
        is_hopper(target.device) if settings.share_prefixes is None else settings.share_prefixes
    )
    limits = Limits(
        requests=settings.max_requests or auto_requests,
        cache=_cache_layout(target, needs, max_drafts),
        blocks=0,
        context=target.spec.context,
        step_tokens=settings.step_tokens or _AUTO_STEP_TOKENS[kind],
        max_drafts=max_drafts,
        fixed_drafts=fixed,
        draft_slots=needs.slots,
        lookahead=needs.lookahead,
        shares_prefixes=shares
        and any(
            isinstance(s, KVSpec) and not s.window and shares_prefixes(s.head_dim, target.dtype)
            for s in target.states
        ),
    )
    block_bytes, one_context = limits.cache.block_bytes, limits.footprint.blocks(limits.context)
    if kind == "cuda":
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info(target.device)[0]
        free = free if others_free is None else min(free, others_free)
        auto_bytes = spare = most_cache_bytes(free, limits, target, needs)
    else:
        spare = psutil.virtual_memory().available
        spare = spare if others_free is None else min(spare, others_free)
        auto_bytes = min(spare // 2, max(_CPU_CACHE_BYTES, one_context * block_bytes))

    one_request = 2 * limits.cache.state_blocks  # its recurrent states, and a snapshot of them
    if settings.kv_cache_tokens is None:
        blocks = min(auto_bytes // block_bytes, 2 * limits.requests * one_context)
    else:
        blocks = pages_for(settings.kv_cache_tokens) * limits.cache.tables + one_request
    if blocks < limits.cache.tables + one_request:
        raise BatchspecError(
            f"{target.spec.name} leaves no memory on {target.device} for a KV cache; "
            "lower engine.max_requests, or use a smaller model or a larger GPU"
        )
    if blocks * block_bytes > spare:
        raise BatchspecError(
            f"engine.kv_cache_tokens={settings.kv_cache_tokens} needs "
            f"{blocks * block_bytes / _GIB:.1f} GiB, but {target.device} has "
            f"{max(spare, 0) / _GIB:.1f} GiB to spare"
        )
    return replace(limits, blocks=blocks)


def most_cache_bytes(free: int, limits: Limits, target: Model, needs: DrafterNeeds) -> int:
    """Returns how many of a GPU's `free` bytes a KV cache may take. The steps need the rest."""
    largest = replace(limits, blocks=free // limits.cache.block_bytes)
    return int(0.96 * free) - _working_bytes(largest, target, needs)


def _cache_layout(target: Model, needs: DrafterNeeds, max_drafts: int) -> CacheLayout:
    states = list(target.states)
    for index, state in enumerate(states):
        if not isinstance(state, KVSpec):
            states[index] = replace(state, max_drafts=max_drafts)
        elif index >= len(states) - needs.target_kv_layers:
            states[index] = replace(state, window=0)  # The drafter reads all of this layer's KV.
    return CacheLayout.of([*states, *needs.states])


def _working_bytes(limits: Limits, target: Model, needs: DrafterNeeds) -> int:
    """Returns an upper estimate of the GPU memory that is neither weights nor KV."""
    spec, size = target.spec, target.dtype.itemsize
    drafted = max(limits.batch_tokens, limits.requests * needs.tokens_per_pass)
    values = max(limits.batch_tokens * target.activation_width, drafted * needs.activation_width)
    activations = (values + 3 * limits.batch_tokens * len(needs.aux_layers) * spec.hidden) * size
    nodes = max(limits.batch_tokens, 2 * limits.requests * needs.tokens_per_pass)
    logits = min(nodes, PART_ROWS * (2 if needs.activation_width else 1)) * spec.vocab * size
    logits *= 2 if spec.hf_reason else 1  # Some models scale or cap them, out of place.
    per_token = 4 + 4 * limits.cache.tables / PAGE_SIZE  # its id, and its share of the page tables
    requests = limits.requests * int(limits.length * per_token + limits.max_drafts * 128)
    sums = (
        len(limits.cache.groups) * PARTIAL_TOKENS + 2 * limits.batch_tokens * limits.shares_prefixes
    )
    kv_splits = sums * max(target.carried_widths) * 4
    # The allocator's fragments may double the temporaries. Graphs, kernels and cuBLAS get a GiB.
    return 2 * (activations + logits + kv_splits) + requests + _GIB
