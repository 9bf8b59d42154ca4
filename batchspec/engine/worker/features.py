"""What a step's requests ask for beyond plain sampling."""

from dataclasses import dataclass

from batchspec.engine.schedule.scheduler import Plan


@dataclass(frozen=True)
class SamplingFeatures:
    """It selects the verifier's graph, so a step pays only for what its requests use."""

    adjusted: bool = False
    mask_words: int = 0  # 0: no request has a grammar
    top: int | None = None  # likeliest tokens to list; None: no output token is scored

    @classmethod
    def of(cls, plan: Plan) -> "SamplingFeatures":
        requests = [running.request for running in plan.scheduled]
        scored = (r.scores for r in requests if r.scores and r.scores.of_output)
        return cls(
            adjusted=any(r.penalties for r in requests),
            mask_words=next((r.grammar.words for r in requests if r.grammar), 0),
            top=max((scores.wanted.top_logprobs for scores in scored), default=None),
        )


PLAIN = SamplingFeatures()
