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
class Span:
    """Consecutive tokens that are scored as they are prefilled: a prompt's, or forced output."""

    collected: RequestLogprobs
    in_output: bool
    first: int  # the index of the first token's entry in the prompt's or the output's logprobs
    tokens: list[int]
    segment: int
    offset: int  # The token at this index of the segment gives the logits for the first one.


def spans_to_score(plan: Plan) -> list[Span]:
    spans = []
    chunks = zip(plan.prefilling, plan.chunks, strict=True)
    for segment, (running, chunk) in enumerate(chunks, len(plan.decoding)):
        request = running.request
        if (collected := request.logprobs) is None:
            continue
        # A chunk gives the logits for the positions from `first` up to, but not including, `end`.
        first, end = running.prefilled - chunk + 1, running.prefilled + 1
        if request.needs_prompt_logprobs and (tokens := request.prompt[first:end]):
            spans.append(Span(collected, False, first - 1, tokens, segment, 0))
        start, before = max(first, request.first_unscored), len(request.prompt)
        if start < min(end, running.known):
            tokens = request.output[start - before : end - before]
            spans.append(Span(collected, True, start - before, tokens, segment, start - first))
    return spans


@dataclass(frozen=True)
class PrefillLogprobs:
    """The logprobs of a step's spans, which hold even if the request is preempted."""

    spans: list[Span]
    chosen: Tensor  # [tokens]
    top_ids: Tensor  # [tokens, top]
    top: Tensor

    def deliver(self, advanced: Container[Request]) -> None:
        chosen, top_ids, top, end = self.chosen.numpy(), self.top_ids.numpy(), self.top.numpy(), 0
        for span in self.spans:
            own = slice(end, end := end + len(span.tokens))
            if span.in_output:
                span.collected.truncate(span.first)
                span.collected.extend(chosen[own], top_ids[own], top[own])
            else:
                entries = slice(span.first, span.first + len(span.tokens))
                span.collected.prompt[entries] = array("f", chosen[own].tobytes())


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

    def of_spans(
        self,
        spans: list[Span],
        starts: Tensor,
        logits_at: Callable[[Tensor], Tensor],
        pad: Callable[[int], int],
    ) -> PrefillLogprobs:
        """Call it after the forward pass. `starts` is where each segment begins."""
        top = max(span.collected.config.top_logprobs * span.in_output for span in spans)
        wanted = [
            (span.segment, offset, token)
            for span in spans
            for offset, token in enumerate(span.tokens, span.offset)
        ]
        parts = []
        for start in range(0, len(wanted), _PROMPT_ROWS):
            few = wanted[start : start + _PROMPT_ROWS]
            padded = few + few[:1] * (pad(len(few)) - len(few))
            segments, offsets, tokens = upload(padded, np.int64, self._device).T
            logits = logits_at(starts[segments] + offsets)
            tops = (self._top_ids[: len(padded), :top], self._top[: len(padded), :top])
            chosen = _of_tokens(logits, tokens, self._kernels.top_logprobs(logits, *tops))
            parts.append([values[: len(few)].clone() for values in (chosen, *tops)])
        return PrefillLogprobs(spans, *(download(torch.cat(x)) for x in zip(*parts, strict=True)))


def _of_tokens(logits: Tensor, tokens: Tensor, normalisers: Tensor) -> Tensor:
    return logits.gather(1, tokens[:, None])[:, 0].float() - normalisers
