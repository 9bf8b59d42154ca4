"""Carries a step's nodes to the host and their masks back, while the forward pass runs."""

import time

import numpy as np
import torch
from torch import Tensor

from batchspec.device.graph_runner import Event
from batchspec.device.transfer import download, upload
from batchspec.engine.request_grammar import BitmaskFiller, Tree
from batchspec.engine.schedule.step import Plan
from batchspec.layers.batch import Batch
from batchspec_kernels import Kernels
from batchspec_kernels.batch import Nodes


class GrammarMasks:
    def __init__(self, nodes: int, words: int, device: torch.device, kernels: Kernels) -> None:
        on_gpu = device.type == "cuda"
        self._device, self._kernels, self._filler = device, kernels, BitmaskFiller()
        self._staged = torch.zeros(nodes, words, dtype=torch.int32, device="cpu", pin_memory=on_gpu)
        self._masks = self._staged.to(device)
        self._masked = torch.zeros(nodes, dtype=torch.int32, device=device)
        self._stream = torch.cuda.Stream(device) if on_gpu else None
        self._watched: tuple[Tensor, Tensor, Event] | None = None

    def watch(self, batch: Batch, nodes: Nodes) -> None:
        """Call it between laying out the step and its forward pass."""
        requests = download(torch.stack([nodes.counts, nodes.starts, nodes.roots]))
        tokens = download(torch.stack([batch.tokens, batch.metadata.ancestors]))
        self._watched = (requests, tokens, Event(self._device))

    def fill(self, plan: Plan) -> float:
        """Returns the seconds of the host's work, without its wait for the layout.

        Every earlier step's tokens must have reached the requests.
        """
        assert self._watched is not None
        (requests, tokens, laid_out), self._watched = self._watched, None
        laid_out.wait()  # The step before has then finished with both copies of the masks.
        started = time.perf_counter()
        (counts, starts, roots), (ids, ancestors) = requests.tolist(), tokens.tolist()
        trees, masked = [], [0] * len(self._masked)
        for running, count, start, root in zip(plan.scheduled, counts, starts, roots, strict=False):
            request = running.request
            if count and request.grammar and request.finish_reason is None:
                drafts = slice(root + 1, root + count)
                trees.append(
                    Tree(request.grammar, request.output, start, ids[drafts], ancestors[drafts])
                )
                masked[start : start + count] = [1] * count
        self._filler.fill(trees, self._staged.numpy())
        if self._stream is not None:
            used = sum(counts)
            with torch.cuda.stream(self._stream):
                self._masks[:used].copy_(self._staged[:used], non_blocking=True)
            torch.cuda.current_stream().wait_stream(self._stream)
        self._masked.copy_(upload(masked, np.int32, self._device))
        return time.perf_counter() - started

    def apply(self, logits: Tensor, part: slice) -> None:
        self._kernels.mask_logits(logits, self._masks[part], self._masked[part])
