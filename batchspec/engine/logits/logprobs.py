"""Computes logprobs on the device, and hands each request its own."""

from array import array
from collections.abc import Callable, Container
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from batchspec.core.options import MAX_TOP_LOGPROBS
from batchspec.device.transfer import download, upload
from batchspec.engine.request import Request
from batchspec.engine.request_logprobs import RequestLogprobs
from batchspec.engine.schedule.step import Plan
from batchspec_kernels import Kernels
from batchspec_kernels.batch import Nodes

_PROMPT_ROWS = 512  # Only this many logits are made at once, outside the graphs' memory.


@dataclass(frozen=True)
class NodeLogprobs:
    """The logprobs of a step's nodes. They are on the host, and valid once the step has ended."""

    plan: Plan
    walks: Tensor  # [requests, 2 + max_drafts]: tokens emitted, the root's node, accepted drafts
    chosen: Tensor  # [nodes]
    top_ids: Tensor  # [nodes, top]
    top: Tensor

    def deliver(self, advanced: Container[Request]) -> None:
        walks = self.walks.numpy()
        counts, roots, paths = walks[:, 0], walks[:, 1:2], walks[:, 2:]
        nodes = np.concatenate([roots, roots + 1 + paths], axis=1)
        kept = nodes[np.arange(nodes.shape[1]) < counts[:, None]]
        chosen, top_ids, top = (t.numpy()[kept] for t in (self.chosen, self.top_ids, self.top))
        ends = counts.cumsum().tolist()
        for running, start, end in zip(self.plan.scheduled, [0, *ends], ends, strict=False):
            if (
                (collected := running.request.logprobs)
                and collected.has_output_logprobs
                and running.request in advanced
            ):
                collected.extend(chosen[start:end], top_ids[start:end], top[start:end])


@dataclass(frozen=True)
class PromptLogprobs:
    """The logprobs of a step's prompt tokens, which hold even if the request is preempted."""

    spans: list[tuple[RequestLogprobs, range]]  # the positions whose next tokens were scored
    logprobs: Tensor

    def deliver(self, advanced: Container[Request]) -> None:
        logprobs, start = array("f", self.logprobs.numpy().tobytes()), 0
        for collected, span in self.spans:
            collected.prompt[span.start : span.stop] = logprobs[start : start + len(span)]
            start += len(span)


class LogprobsComputer:
    def __init__(self, nodes: int, device: torch.device, kernels: Kernels) -> None:
        self._device, self._kernels = device, kernels
        self._normalisers, self._chosen = torch.zeros(2, nodes, dtype=torch.float32, device=device)
        self._top = self._chosen.new_zeros(nodes, MAX_TOP_LOGPROBS)
        self._top_ids = torch.zeros_like(self._top, dtype=torch.int32)

    def measure(self, logits: Tensor, part: slice, top: int) -> None:
        """Call it before anything is masked."""
        tops = (self._top_ids[part, :top], self._top[part, :top])
        self._normalisers[part] = self._kernels.top_logprobs(logits, *tops)

    def choose(self, logits: Tensor, part: slice, tokens: Tensor) -> None:
        self._chosen[part] = _of_tokens(logits, tokens.clamp(min=0), self._normalisers[part])

    def of_nodes(
        self, plan: Plan, nodes: Nodes, counts: Tensor, paths: Tensor, size: int, top: int
    ) -> NodeLogprobs:
        walks = torch.cat([counts[:, None], nodes.starts[:, None], paths[:, :-1]], dim=1)
        values = (self._chosen[:size], self._top_ids[:size, :top], self._top[:size, :top])
        return NodeLogprobs(plan, download(walks[: plan.sampling]), *map(download, values))

    def of_prompts(
        self,
        plan: Plan,
        starts: Tensor,
        logits_at: Callable[[Tensor], Tensor],
        pad: Callable[[int], int],
    ) -> PromptLogprobs:
        """Call it after the forward pass. `starts` is where each request's segment begins."""
        spans, wanted = [], []
        for index, (running, chunk) in enumerate(zip(plan.prefilling, plan.chunks, strict=True)):
            prompt, collected = running.request.prompt, running.request.logprobs
            span = range(running.prefilled - chunk, min(running.prefilled, len(prompt) - 1))
            if collected and running.request.needs_prompt_logprobs and span:
                spans.append((collected, span))
                request = len(plan.decoding) + index
                wanted += [(request, at - span.start, prompt[at + 1]) for at in span]
        logprobs = [self._chosen[:0]]
        for start in range(0, len(wanted), _PROMPT_ROWS):
            few = wanted[start : start + _PROMPT_ROWS]
            padded = few + few[:1] * (pad(len(few)) - len(few))
            requests, offsets, tokens = upload(padded, np.int64, self._device).T
            logits = logits_at(starts[requests] + offsets)
            no_tops = (self._top_ids[: len(padded), :0], self._top[: len(padded), :0])
            normalisers = self._kernels.top_logprobs(logits, *no_tops)
            logprobs.append(_of_tokens(logits, tokens, normalisers)[: len(few)])
        return PromptLogprobs(spans, download(torch.cat(logprobs)))


def _of_tokens(logits: Tensor, tokens: Tensor, normalisers: Tensor) -> Tensor:
    return logits.gather(1, tokens[:, None])[:, 0].float() - normalisers
