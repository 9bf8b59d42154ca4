"""What a step's requests ask for beyond plain sampling."""

from dataclasses import dataclass

from batchspec.engine.schedule.step import Plan


@dataclass(frozen=True)
class SamplingFeatures:
    """It selects the verifier's graph, so a step pays only for what its requests use."""

    penalized: bool = False
    mask_words: int = 0  # It is 0 if no request has a grammar.
    top: int | None = None  # top logprobs to list, or None if no request wants output logprobs

    @classmethod
    def of(cls, plan: Plan) -> "SamplingFeatures":
        requests = [running.request for running in plan.scheduled]
        scored = (r.logprobs for r in requests if r.logprobs and r.logprobs.has_output_logprobs)
        top = max((collected.config.top_logprobs for collected in scored), default=None)
        return cls(
            penalized=any(r.penalties for r in requests),
            mask_words=next((r.grammar.words for r in requests if r.grammar), 0),
            top=top,
        )


PLAIN = SamplingFeatures()
