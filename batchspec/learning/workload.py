"""Where the engine's time goes, and how a head with a given acceptance would change that."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

_DECAY = 0.7  # This is the weight that earlier steps keep at each review.
# Lookup stays beside a head, and the two draft much of the same text. So the weaker of them keeps
# only this fraction of its effect: if it alone would save 30% of the steps, it saves 6% of those
# that the better one leaves. The fraction is fitted to one job in docs/benchmarks.md.
_WEAKER_PROPOSER_WEIGHT = 1 / 5


@dataclass(frozen=True)
class Costs:
    token_seconds: float  # of one more token in a step that is bound by arithmetic
    step_seconds: float  # of the smallest step, which only reads the weights
    layers: int  # of the target
    gpus: int = 1  # The target is split over this many GPUs, while a head runs on one.

    @property
    def level(self) -> float:
        """A level of drafts as a share of the target's pass: a layer, and an LM head as large."""
        return 2 * self.gpus / self.layers

    @property
    def upkeep(self) -> float:
        """The share of time that a head takes while it drafts nothing, to write its KV."""
        return self.level / 4


@dataclass
class Workload:
    """Sums over recent steps."""

    costs: Costs
    seconds: float = 0.0
    emitted: float = 0.0
    # The rest concerns decoding alone, since no drafter shortens a prefill.
    decoded: float = 0.0  # tokens emitted
    roots: float = 0.0  # Each decoding request has one in each step.
    drafts: float = 0.0  # These are the drafts that the target verified.
    head_roots: float = 0.0  # the roots from which a head drafted
    token_seconds: float = 0.0
    weight_seconds: float = 0.0
    kv_seconds: float = 0.0

    def add(
        self,
        seconds: float,
        roots: int,
        drafts: int,
        prefilled: int,
        emitted: int,
        first_tokens: int,  # of those emitted, from requests whose prefill ended
        by_head: bool,
    ) -> None:
        tokens = roots + drafts + prefilled
        decoding = (roots + drafts) / tokens
        arithmetic = min(seconds, tokens * self.costs.token_seconds)
        weights = min(seconds - arithmetic, self.costs.step_seconds)
        self.seconds += seconds
        self.emitted += emitted
        self.decoded += max(0, emitted - first_tokens)
        self.roots += roots
        self.drafts += drafts
        self.head_roots += roots * by_head
        self.token_seconds += decoding * arithmetic
        self.weight_seconds += decoding * weights
        self.kv_seconds += decoding * (seconds - arithmetic - weights)

    def decay(self) -> None:
        for name, value in list(vars(self).items()):
            if name != "costs":
                setattr(self, name, _DECAY * value)

    @property
    def rate(self) -> float:
        """Tokens a second."""
        return self.emitted / self.seconds

    @property
    def acceptance(self) -> float:
        return self.decoded / self.roots if self.roots else 1.0

    @property
    def head_share(self) -> float:
        return self.head_roots / self.roots if self.roots else 0.0

    def saving(self, histogram: Sequence[float]) -> float:
        """The share of the time that a head would save beside lookup. It may be negative.

        Slot j of its histogram counts the steps that kept j drafts, and it drafts to its best
        depth. Fewer steps read the weights and the KV less often, while every verified draft costs
        arithmetic. The head's own KV, which its window bounds, is left out.
        """
        costs, total = self.costs, sum(histogram)
        if not self.decoded or not total:
            return -costs.upkeep
        kept = [sum(histogram[depth:]) / total for depth in range(1, len(histogram))]
        rejected_now = (self.roots + self.drafts - self.decoded) / self.roots
        options = []
        for depth, accepted in enumerate(accumulate(kept), 1):
            weaker, better = sorted([1 + accepted, self.acceptance])
            roots = self.decoded / better * (1 - _WEAKER_PROPOSER_WEIGHT * (1 - 1 / weaker))
            # The draft budget leaves out about half of the drafts that follow a wrong one.
            reached = 1 + accepted - kept[depth - 1]
            rejected = max(rejected_now, (depth + reached) / 2 - accepted)
            levels = depth * costs.level
            reading = self.kv_seconds + self.weight_seconds * (1 + levels)
            arithmetic = costs.token_seconds * (self.decoded + roots * (rejected + levels))
            options.append(reading * roots / self.roots + arithmetic)
        now = self.token_seconds + self.weight_seconds + self.kv_seconds
        return (now - min(options)) / self.seconds - costs.upkeep
