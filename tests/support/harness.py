"""Drives the token-level engine directly, with drafters that no user would choose."""

from dataclasses import replace

import torch

from batchspec.core.options import DrafterOptions
from batchspec.core.sampling import noise_key
from batchspec.device.choice import kernels_for
from batchspec.drafters.load import prepare_drafter
from batchspec.drafters.protocol import DrafterNeeds
from batchspec.drafters.step import Drafts
from batchspec.engine.limits import Settings
from batchspec.engine.loop import Loop
from batchspec.engine.request import Request
from batchspec.layers.builder import LayerBuilder
from batchspec.layers.weights import WeightLoader
from batchspec.models.config import spec_of
from batchspec.models.decoder import load_decoder
from batchspec_kernels import TRITON
from reference_heads import LAYOUTS
from tiny_models import DEVICE

GREEDY = (0.0, 0, 1.0, 0.0)


def decoder_of(model, dtype=torch.float32, kernels=None, **precision):
    spec, device = replace(spec_of(model.config, "tiny"), **precision), torch.device(DEVICE)
    tensors = model.state_dict().items()
    return load_decoder(spec, tensors, dtype, device, kernels or kernels_for(device), True)


def new_builder(dtype=torch.bfloat16, **settings):
    weights = WeightLoader("layer", dtype, torch.device(DEVICE))
    return LayerBuilder(weights, TRITON, context=256, invariant=True, **settings)


def head_drafter(folder, layout, model, target, **options):
    """A random head for the transformers `model`, whose decoder is `target`."""
    options = DrafterOptions(kind=LAYOUTS[layout](folder, model).kind, name=folder, **options)
    return prepare_drafter(options, target.spec, None)(target)


def make_loop(target, drafter=None, fixed=True, **settings):
    defaults = {"max_requests": 8, "kv_cache_tokens": 4096, "step_tokens": 128}
    return Loop(target, drafter, fixed, Settings(**defaults | settings))


def request(prompt, max_tokens, settings=GREEDY, row=0, stop_ids=()):
    return Request(list(prompt), max_tokens, noise_key(0, row, 0), settings, frozenset(stop_ids))


def run(loop, requests):
    """Run to the end, and check that every page came back."""
    for item in requests:
        loop.add(item)
    while loop.busy:
        loop.step()
    assert loop.scheduler.cache.pool.free == loop.limits.blocks
    assert all(item.finish_reason for item in requests)
    return [item.output for item in requests]


class _Stateless:
    needs = DrafterNeeds()
    num_proposers = 1
    branches = False
    priors = torch.tensor([0.5, 0.7, 0.9])

    def observe(self, context, batch, accepted):
        accepted.counts.sum()  # an empty CUDA graph draws a warning


class RandomDrafter(_Stateless):
    """Chains of arbitrary tokens, and of arbitrary length."""

    def __init__(self, max_drafts, vocab):
        self.max_drafts, self.depths, self._vocab = max_drafts, (max_drafts,), vocab

    def propose(self, context, rows, limits, depth):
        level = torch.arange(self.max_drafts, device=rows.device)
        noise = (context.requests.lengths[rows] * 7919 + rows * 104729)[:, None] + level * 1299709
        buckets = (noise % 3).masked_fill(level > noise[:, :1] % (self.max_drafts + 1), -1)
        return Drafts(noise % self._vocab, (level - 1).expand_as(noise), buckets)


class TreeOracle(_Stateless):
    """Trees in which the known right token hides under a varying sibling, or is missing."""

    branches = True
    max_drafts, depths = 9, (4,)

    def __init__(self, finished, vocab):
        finished = sorted(finished, key=lambda item: item.key)
        self._keys = torch.tensor([item.key for item in finished], device=DEVICE)
        length = max(map(len, finished)) + 16
        texts = [(item.prompt + item.output + [0] * length)[:length] for item in finished]
        self._texts, self._vocab = torch.tensor(texts, device=DEVICE), vocab
        self._parents, self._depth, self._sibling = torch.tensor(
            [
                [-1, -1, 0, 1, 1, 0, 4, 4, 7],
                [0, 0, 1, 1, 1, 1, 2, 2, 3],
                [0, 1, 0, 0, 1, 1, 0, 1, 0],
            ],
            device=DEVICE,
        )

    def propose(self, context, rows, limits, depth):
        text = torch.searchsorted(self._keys, context.requests.keys[rows]).clamp(
            max=len(self._keys) - 1
        )
        positions = context.requests.lengths[rows][:, None] + self._depth
        truth = self._texts[text[:, None], positions]
        lucky = (positions * 5 + text[:, None]) % 7 % 3  # 2: neither sibling is right
        tokens = truth.where(self._sibling == lucky, (truth + 1 + self._sibling) % self._vocab)
        return Drafts(tokens, self._parents.expand_as(tokens), positions % 3)
