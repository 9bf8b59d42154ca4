"""Sets up a job's conversion of input rows to token ids, and tries it on the first rows."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from itertools import chain
from typing import TYPE_CHECKING

from batchspec.config.job import JobConfig
from batchspec.core.errors import BatchspecError, RowError, bad_settings, foreign_token
from batchspec.core.sampling import check_token_ids
from batchspec.core.work import Work
from batchspec.inputs.source import Reader
from batchspec.job.feeding.feed import Feed
from batchspec.job.feeding.row_notes import RowNotes
from batchspec.job.job import Job
from batchspec.job.pipeline import EVIDENCE_ROWS, ErrorGuard
from batchspec.job.scoring import AnswerEncoder
from batchspec.output.schema import InputRow
from batchspec.output.shards import Ledger
from batchspec.text.tokenizer_checks import refuse_hidden_format, warn_of_changes
from batchspec.text.truncate import Truncation

if TYPE_CHECKING:  # This module imports torch.
    from batchspec.models.spec import ModelSpec

log = logging.getLogger(__name__)


class InputPreprocessor:
    def __init__(self, job: Job, spec: "ModelSpec") -> None:
        config = job.config
        check_token_ids(config.sampling, spec.vocab)
        self._config, self._job, self._vocab = config, job, spec.vocab
        # Tokenizers are not thread-safe, so the reader does not share the engine's.
        self.tokenizer = job.checkpoint.tokenizer()
        warn_of_changes(self.tokenizer)
        # The encoder must let a long prompt through if it is to be truncated.
        self._context = None if config.prompt.truncate else spec.context
        chat = config.prompt.encoder(self.tokenizer, None, self._context).chat
        if config.prompt.version > 1 and config.input.format != "openai":
            refuse_hidden_format(job.checkpoint, chat, config.prompt.chat)
        if chat:
            log.info("prompts go through the model's chat template")
        else:
            cause = "prompt.chat is false" if config.prompt.chat is False else "none was found"
            log.info("prompts are raw text, without a chat template: %s", cause)
        if config.score and config.score.choices:
            AnswerEncoder(self.tokenizer).labels(config.score.choices, new_turn=chat)
        self._truncation = _truncation(config, spec.context, chat, self.tokenizer.bos_token_id)

    def feed(self, ledger: Ledger, now: datetime | None, source: Reader | None = None) -> Feed:
        """`source` stands in for the job's own."""
        job = self._job
        encoder = self._config.prompt.encoder(self.tokenizer, now, self._context)
        return Feed(
            source or job.source,
            job.plan,
            ledger,
            job.parser,
            encoder,
            self._truncation,
            RowNotes(self._config, self.tokenizer, encoder),
        )

    def first_rows(self, count: int, samples: int = 1) -> Iterator[Work[InputRow]]:
        """A row gives work for each of `samples` if they have prompts of their own."""
        bounds = (count, self._config.input.limit, self._job.plan.rows)
        rows = range(min(bound for bound in bounds if bound is not None))
        feed = self.feed(Ledger(rows, samples), None)
        work = map(self._in_vocabulary, chain.from_iterable(feed.in_input_order()))
        return iter(sorted(work, key=lambda w: w.row_index)) if self._job.plan.of_parts else work

    def _in_vocabulary(self, work: Work[InputRow]) -> Work[InputRow]:
        """Fails a row that the engine would fail for its token ids."""
        if isinstance(prompt := work.prompt, RowError) or self._job.recipe:
            return work
        try:
            check_token_ids(work.sampling or self._config.sampling, self._vocab)
        except BatchspecError as error:
            return replace(work, prompt=bad_settings(error))
        return replace(work, prompt=foreign_token(prompt, self._vocab) or prompt)

    def try_first_rows(self) -> None:
        """Refuse a new job whose rows nearly all fail, before anything is loaded or pinned."""
        outcomes = [
            (work.row_index, str(work.prompt) if isinstance(work.prompt, RowError) else None)
            for work in self.first_rows(EVIDENCE_ROWS)
        ]
        ErrorGuard(self._config.output.max_error_rate, len(outcomes)).check(outcomes)


def _truncation(config: JobConfig, context: int, chat: bool, bos: int | None) -> Truncation | None:
    side = config.prompt.truncate
    if side is None:
        return None
    tokens = config.prompt.max_tokens or context - config.sampling.max_tokens
    if not 2 <= tokens < context:
        raise BatchspecError(
            f"prompt.truncate would leave {tokens} tokens, in a context of {context}; set "
            "prompt.max_tokens below the context, or lower sampling.max_tokens"
        )
    if chat and side == "right":
        raise BatchspecError(
            "prompt.truncate=right would cut off the chat template's last turn; use middle"
        )
    return Truncation(side, tokens, bos)
