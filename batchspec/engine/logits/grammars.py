"""Compiles structured-output grammars against a model's vocabulary, with llguidance."""

from collections.abc import Collection, Sequence
from functools import lru_cache, partial
from typing import Any

from llguidance import LLMatcher, LLParserLimits, hf

from batchspec.core.errors import BatchspecError
from batchspec.core.structured_outputs import (
    after_thinking,
    grammar_of,
    in_final_channel,
    unsupported,
)
from batchspec.core.work import HARMONY_TAGS, Reply, Start
from batchspec.engine.request_grammar import CompiledGrammar, failure_of, has_error

# Fuel is llguidance's limit on the work for one mask. Cached lexer states cost none, so running out
# would depend on the other requests. Its limit on the number of states bounds the work instead.
_LEXER_FUEL = 10**9


class Grammars:
    """A cache of one model's compiled grammars. Indexing the vocabulary takes about a second."""

    def __init__(self, tokenizer: Any, vocab: int, eos_ids: Collection[int]) -> None:
        if not (ends := sorted(token for token in eos_ids if token < vocab)):
            raise BatchspecError("structured output needs a model with an EOS token")
        try:
            self._tokenizer = hf.from_tokenizer(tokenizer, max(vocab, len(tokenizer)), ends)
        except ValueError as error:
            raise BatchspecError(f"structured output cannot use this tokenizer: {error}") from None
        self._ends, self._added_ids = ends, tokenizer.get_added_vocab()
        self._encode = partial(tokenizer.encode, add_special_tokens=False)
        self.grammar_states = lru_cache(256)(self._grammar_states)

    def _grammar_states(
        self, name: str, structure: str | Sequence[str], reply: Reply | None = None
    ) -> CompiledGrammar:
        grammar = grammar_of(name, structure)
        if reply and reply.tags == HARMONY_TAGS:
            header = None if reply.start == Start.THINKING else self._encode(HARMONY_TAGS[0])
            rest, channel = self._encode(HARMONY_TAGS[1]), self._added_ids["<|channel|>"]
            grammar = in_final_channel(grammar, header, rest, channel, self._ends)
        elif reply and reply.tags:
            opening, closing = reply.tags
            first = None if reply.start == Start.THINKING else self._added_ids[opening]
            last = self._added_ids.get(closing, closing)
            grammar = after_thinking(grammar, first, last, self._ends)
        limits = LLParserLimits(step_lexer_fuel=_LEXER_FUEL, verbose_errors=False)
        new_matcher = partial(LLMatcher, self._tokenizer, grammar, log_level=0, limits=limits)
        compiled = CompiledGrammar(new_matcher, self._tokenizer.vocab_size)
        if has_error(compiled.start):
            raise unsupported(name, failure_of(compiled.start))
        return compiled
