"""Scores given answers and labels after a prompt, for `command=score` and for recipes."""

import logging
import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from batchspec.config.recipe import ScoreOptions
from batchspec.core.completion import Completion, Record
from batchspec.core.errors import BatchspecError, RowError
from batchspec.core.options import LogprobsConfig
from batchspec.core.sampling import Sampling
from batchspec.core.schema import is_unicode
from batchspec.core.work import HARMONY_TAGS, Progress, Work
from batchspec.inputs.cells import column_values
from batchspec.inputs.columns import find_column
from batchspec.output.schema import InputRow
from batchspec.text.detokenize import Detokenizer
from batchspec.text.parsers.harmony import FINAL_HEADER
from batchspec.text.parsers.reasoning import model_tags

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from batchspec.engine.generation import Generation

log = logging.getLogger(__name__)

LABEL_LOGPROBS = LogprobsConfig(logprobs=True)
_LOW_MASS = 0.01  # Labels with less of the probability than this are not what the model would say.


class AnswerEncoder:
    """Tokenizes an answer apart from its prompt, so that the prompt keeps its usual tokens."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        self._text = Detokenizer(tokenizer).for_row(Sampling(skip_special_tokens=False), False)
        is_harmony = model_tags(tokenizer.chat_template) == HARMONY_TAGS
        self._header = self._tokens(FINAL_HEADER) if is_harmony else []

    def opened(self, prompt: list[int], new_turn: bool) -> list[int]:
        """Leads a prompt up to where an answer may stand, which for gpt-oss is after a header."""
        return prompt + self._header if new_turn and self._header else prompt

    def encode(self, answer: object, new_turn: bool) -> list[int]:
        if answer is None or answer in ("", [], ()):
            raise RowError("empty_answer: there is no answer to score")
        if isinstance(answer, list | tuple) and all(_is_id(token) for token in answer):
            return [int(token) for token in answer]
        if not isinstance(answer, str) or not is_unicode(answer):
            raise RowError(f"bad_answer: expected text or token ids, not {answer!r:.100}")
        tokens = self._tokens(answer)
        if not new_turn and self._text.decode([tokens]) != [answer]:
            # SentencePiece has put a space first, which does not belong inside a text.
            newline, joined = self._tokens("\n"), self._tokens(f"\n{answer}")
            tokens = joined[len(newline) :] if joined[: len(newline)] == newline else tokens
        if not tokens:
            raise RowError("empty_answer: it has no tokens")
        return tokens

    def labels(self, labels: Sequence[str], new_turn: bool) -> list[list[int]]:
        encoded = [self.encode(label, new_turn) for label in labels]
        for label, tokens in zip(labels, encoded, strict=True):
            if (first := labels[encoded.index(tokens)]) != label:
                raise BatchspecError(f"the choices {first!r} and {label!r} have the same tokens")
        return encoded

    def _tokens(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _is_id(token: object) -> bool:
    return isinstance(token, Integral) and not isinstance(token, bool)


def choice_shares(scored: Sequence[Completion]) -> tuple[list[float], float]:
    """Returns each scored label's share of the labels' probability, and that probability.

    A label that begins another, as 1 does 10, is left only with what the other does not take.
    """
    logprobs = [math.fsum(label.logprobs or ()) for label in scored]
    highest, tokens = max(logprobs), [label.token_ids for label in scored]
    own: dict[int, float] = {}
    for i in sorted(range(len(scored)), key=lambda i: -len(tokens[i])):
        longer = (own[j] for j in own if tokens[j][: len(tokens[i])] == tokens[i])
        own[i] = max(math.exp(logprobs[i] - highest) - math.fsum(longer), 0.0)
    total = math.fsum(own.values())
    return [own[i] / total for i in range(len(scored))], min(total * math.exp(highest), 1.0)


def answer_column(options: ScoreOptions, inputs: pa.Schema) -> str | None:
    if options.column is None:
        return None
    name = find_column(options.column, inputs.names, "score.column", "")
    if pa.types.is_primitive(dtype := inputs.field(name).type) and not pa.types.is_null(dtype):
        raise BatchspecError(f"the column {name!r} holds {dtype}, not text or token ids")
    return name


def score_fields(options: ScoreOptions) -> list[pa.Field]:
    """The columns that scoring adds to those of token ids and logprobs."""
    fields = [pa.field("perplexity", pa.float64())] if options.column is not None else []
    if options.choices:
        shares = pa.struct([(label, pa.float64()) for label in options.choices])
        fields += [pa.field("choice_probs", shares), pa.field("choice_mass", pa.float64())]
    return fields


@dataclass(eq=False)
class _Row:
    """A row has one request for its answer, if it has one, and then one for each label."""

    row: InputRow
    requests: int
    scored: dict[int, Completion] = field(default_factory=dict)


class Scorer:
    def __init__(
        self,
        options: ScoreOptions,
        inputs: pa.Schema,
        tokenizer: "PreTrainedTokenizerBase",
        generation: "Generation[Any]",
    ) -> None:
        self._column, self._choices = answer_column(options, inputs), options.choices or ()
        self._encoder, self._generation = AnswerEncoder(tokenizer), generation
        self._labels = {turn: self._encoder.labels(self._choices, turn) for turn in (False, True)}
        self._open, self._warned = 0, False

    def run(
        self, source: Iterable[Work[InputRow] | None]
    ) -> Generator[Progress[InputRow], None, None]:
        with closing(self._generation.run(self._requests(source))) as steps:
            for progress in steps:
                finished: list[tuple[InputRow, Completion]] = []
                for (row, position), completion in progress.completions:
                    row.scored[position] = completion
                    if len(row.scored) == row.requests:
                        finished.append((row.row, self._record(row)))
                self._open -= len(finished)
                tokens = sum(record.completion_tokens for _, record in finished)
                yield Progress(finished, tokens, self._open)

    def _requests(self, source: Iterable[Work[InputRow] | None]) -> Iterator[Work[Any] | None]:
        """A row's requests are neighbours, so the later ones find its prompt in the cache."""
        for work in source:
            if work is None:
                yield None
                continue
            own: Work[Any] = work
            new_turn, requests = work.reply.new_turn, []
            try:
                if isinstance(work.prompt, RowError):
                    raise work.prompt
                own = replace(own, prompt=self._encoder.opened(work.prompt, new_turn))
                if self._column is not None:
                    (cell,) = column_values(work.tag.values[self._column])
                    if isinstance(cell, RowError):
                        raise cell
                    requests.append(replace(own, answer=self._encoder.encode(cell, new_turn)))
                for label in self._labels[new_turn]:
                    requests.append(replace(own, answer=label, logprobs_config=LABEL_LOGPROBS))
            except RowError as error:
                requests = [replace(own, prompt=error.with_traceback(None))]
            row = _Row(work.tag, len(requests))
            self._open += 1
            yield from (replace(each, tag=(row, i)) for i, each in enumerate(requests))

    def _record(self, row: _Row) -> Record:
        scored = [row.scored[position] for position in range(row.requests)]
        if failed := next((c for c in scored if c.error is not None), None):
            return Record(**vars(failed))
        first, values = scored[0], dict[str, Any]()
        if self._column is not None:
            values["perplexity"] = first.perplexity
        if self._choices:
            shares, mass = choice_shares(scored[-len(self._choices) :])
            values["choice_probs"] = dict(zip(self._choices, shares, strict=True))
            values["choice_mass"] = mass
            self._warn_of(mass, first.row_index)
        tokens = first.completion_tokens
        if self._column is None:
            tokens = sum(label.completion_tokens for label in scored)
        record = Record(**vars(first), values=values, nbytes=8 * len(self._choices))
        return replace(record, num_steps=tokens, total_tokens=tokens)

    def _warn_of(self, mass: float, row_index: int) -> None:
        if mass < _LOW_MASS and not self._warned:
            self._warned = True
            log.warning(
                "in row %d, score.choices hold only %.2g of the probability (see choice_mass): "
                "the model may want to think first, or to spell them otherwise",
                row_index,
                mass,
            )
