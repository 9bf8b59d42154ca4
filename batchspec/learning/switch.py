"""Moves a running loop between suffix lookup, lookup beside a training, and a head."""

import gc
import math

import torch
from transformers import PreTrainedTokenizerBase

from batchspec.core.options import DrafterOptions
from batchspec.drafters import eagle
from batchspec.drafters.combined import CombinedDrafter
from batchspec.drafters.heads.files import HeadFiles
from batchspec.drafters.protocol import Builder, DrafterConfig
from batchspec.engine.limits import most_cache_bytes
from batchspec.engine.loop import Loop
from batchspec.models.decoder import Decoder

_LENT_SHARE = 0.5  # of the cache, at most


class Switch:
    """Each move frees the cache, and builds another in the memory that is then left.

    No move shortens the longest request that fits, since that could fail a row. After one that
    raises, `restore` must follow.
    """

    def __init__(self, loop: Loop, target: Decoder, tokenizer: PreTrainedTokenizerBase) -> None:
        assert loop.drafter is not None
        self._loop, self._target, self._tokenizer = loop, target, tokenizer
        self._lookup, self._length = loop.drafter, loop.limits.length
        self._as_started = True

    def room(self, cache_can_shrink: bool) -> float:
        """Returns the bytes that training may take: spare ones, and perhaps the cache's."""
        if (device := self._target.device).type != "cuda":
            return math.inf
        free, limits = torch.cuda.mem_get_info(device)[0], self._loop.limits
        # Free memory is spare only if the cache could have taken it too.
        held = limits.blocks * limits.cache.block_bytes
        most = most_cache_bytes(free + held, limits, self._target, self._lookup.needs)
        spare = max(0, most - held)
        if not cache_can_shrink:
            return spare
        one_request = limits.footprint.blocks(self._length) + limits.cache.state_blocks
        lent = max(0, min(_LENT_SHARE * limits.blocks, limits.blocks - 1.1 * one_request))
        return spare + lent * limits.cache.block_bytes

    def leave_free(self, nbytes: int) -> None:
        self._release()
        # The cache is sized while this placeholder holds the memory.
        placeholder = torch.empty(nbytes, dtype=torch.uint8, device=self._target.device)
        self._loop.rebuild(self._lookup, self._length)
        del placeholder
        torch.cuda.empty_cache()

    def prepare(self, files: HeadFiles) -> Builder:
        """Checks a head without touching the loop."""
        options = DrafterOptions(kind="eagle", name=files)
        return eagle.prepare(DrafterConfig(options, self._target.spec, self._tokenizer))

    def use_head(self, build: Builder) -> None:
        self._release()
        self._loop.rebuild(CombinedDrafter(build(self._target), self._lookup), self._length)

    def restore(self) -> None:
        """Returns to lookup alone, with the whole cache."""
        if not self._as_started:
            self._release()
            self._loop.rebuild(self._lookup)
            self._as_started = True

    def _release(self) -> None:
        self._as_started = False
        # A job has frozen its objects, and no collection would free a frozen cycle's tensors.
        frozen = gc.get_freeze_count()
        gc.unfreeze()
        self._loop.release()
        if frozen:
            gc.freeze()
