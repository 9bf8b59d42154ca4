"""From a prompt (text, messages or token ids) to the token ids that the model reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from batchspec.core.errors import BatchspecError, RowError, bad_settings, prompt_too_long
from batchspec.core.schema import FLAG
from batchspec.text.chat_template import refuse_unread, template_arguments

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


# transformers passes no functions to a template, so the clock is replaced from inside it.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set out = namespace(text=format) %}"
    "{% for code, value in fixed_clock.items() %}"
    "{% set out.text = out.text.replace(code, value) %}"
    "{% endfor %}{{ out.text }}{% endmacro %}{{ '' }}"
)
# Text beyond both limits is refused without the seconds that tokenizing it would take.
_FREE_CHARACTERS, _TOKEN_CHARACTERS = 2**20, 32
_DATE_LETTERS = "aAbBcdDeFHIjmMpRSTuUVwWxXyYzZ"
SIDES = ("left", "middle", "right")


@dataclass(frozen=True, slots=True)
class Chat:
    """Messages with options of their own, which take precedence over the encoder's."""

    messages: Sequence[object]
    arguments: Mapping[str, Any] = field(default_factory=dict)
    continue_final_message: bool | None = None
    add_generation_prompt: bool = True  # It is ignored when the final message is continued.


@dataclass(frozen=True, slots=True)
class Raw:
    """Text or token ids that bypass the chat template and its options."""

    prompt: object
    add_special_tokens: bool


class PromptEncoder:
    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        *,
        chat: bool | None = None,
        system: str | None = None,
        add_special_tokens: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        now: datetime | None = None,  # the date that chat templates see, instead of the clock's
        context: int | None = None,  # A prompt that would fill this context is an error.
    ) -> None:
        for name, flag in (("chat", chat), ("add_special_tokens", add_special_tokens)):
            FLAG.check(f"prompt.{name}", False if flag is None else flag)
        FLAG.check("prompt.continue_final_message", continue_final_message)
        self._arguments = template_arguments(chat_template_kwargs, "prompt.chat_template_kwargs")
        self._continue = continue_final_message
        has_template = bool(tokenizer.chat_template)
        if chat and not has_template:
            raise BatchspecError("prompt.chat is true, but the model has no chat template")
        self.chat = has_template if chat is None else chat
        given = {
            "prompt.system": system is not None,
            "prompt.chat_template_kwargs": self._arguments,
            "prompt.continue_final_message": continue_final_message,
        }
        self._chat_option = next((key for key, value in given.items() if value), None)
        if self._chat_option and not self.chat:
            raise BatchspecError(f"{self._chat_option} needs a chat template, and none is in use")
        if self._arguments:
            template = tokenizer.get_chat_template()
            refuse_unread(self._arguments, template, "prompt.chat_template_kwargs")
        if add_special_tokens and self.chat:
            raise BatchspecError(
                "prompt.add_special_tokens applies to raw text, since a chat template writes its "
                "own; set prompt.chat=false"
            )
        self._tokenizer, self._system, self._context = tokenizer, system, context
        self._add_special_tokens = not self.chat and add_special_tokens is not False
        self._template_names: dict[str, Any] = {}
        if now and self.chat and "strftime_now" in (template := tokenizer.get_chat_template()):
            codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in _DATE_LETTERS]
            clock = {code: now.strftime(code) for code in codes}
            self._template_names = {"chat_template": _FIXED_CLOCK + template, "fixed_clock": clock}

    def encode(self, prompts: Sequence[object]) -> list[list[int] | RowError]:
        """Tokenize each prompt. An unusable one gives a RowError, and a RowError passes through."""
        rendered = [self._render_or_fail(prompt) for prompt in prompts]
        usual = self._add_special_tokens
        special = [p.add_special_tokens if isinstance(p, Raw) else usual for p in prompts]
        pairs = list(zip(rendered, special, strict=True))
        texts = {s: [t for t, own in pairs if own == s and isinstance(t, str)] for s in {*special}}
        encoded = {s: iter(self._tokenize(group, s)) for s, group in texts.items() if group}
        results = [next(encoded[s]) if isinstance(item, str) else item for item, s in pairs]
        return [self._check_length(r) if isinstance(r, list) else r for r in results]

    def continued(self, prompt: Any) -> str:
        """The text of the message that a valid prompt's completion continues, or "" if none."""
        if isinstance(prompt, Raw):
            return ""
        chat = prompt if isinstance(prompt, Chat) else Chat(prompt)
        last: Any = chat.messages[-1]
        return str(last["content"]) if self._continues(chat) else ""

    def _continues(self, chat: Chat) -> bool:
        own = chat.continue_final_message
        return self._continue if own is None else own

    def _check_length(self, tokens: list[int]) -> list[int] | RowError:
        if self._context is not None and len(tokens) >= self._context:
            return prompt_too_long(f"{len(tokens)} tokens", self._context)
        return tokens or RowError("empty_prompt: it has no tokens")

    def _tokenize(self, texts: list[str], special: bool) -> list[list[int]]:
        encoded: list[list[int]] = self._tokenizer(
            texts,
            add_special_tokens=special,
            return_attention_mask=False,
            verbose=False,
        )["input_ids"]
        bos, bos_id = self._tokenizer.bos_token, self._tokenizer.bos_token_id
        if special and bos:
            for text, ids in zip(texts, encoded, strict=True):
                if text.startswith(bos) and ids[:2] == [bos_id, bos_id]:
                    del ids[0]
        return encoded

    def _render_or_fail(self, prompt: object) -> str | list[int] | RowError:
        try:
            rendered = self._render(prompt.tolist() if isinstance(prompt, np.ndarray) else prompt)
            if isinstance(rendered, str):
                if self._context and len(rendered) > max(
                    _FREE_CHARACTERS, _TOKEN_CHARACTERS * self._context
                ):
                    raise prompt_too_long(f"{len(rendered)} characters", self._context)
                rendered.encode()  # A lone surrogate would fail the tokenizer's whole batch.
        except UnicodeEncodeError as error:
            return RowError(f"bad_prompt: {error}")
        except RowError as error:
            return error.with_traceback(None)
        return rendered

    def _render(self, prompt: object) -> str | list[int]:
        if isinstance(prompt, RowError):
            raise prompt
        if isinstance(prompt, Chat):
            return self._apply_template(prompt)
        raw = False
        if isinstance(prompt, Raw):
            raw, prompt = True, prompt.prompt
        if prompt is None:
            raise RowError("null_prompt: the prompt is missing")
        if not isinstance(prompt, str | list | tuple):
            kind = type(prompt).__name__
            raise RowError(f"bad_prompt: expected text, messages or token ids, not {kind}")
        if not prompt:
            raise RowError("empty_prompt: the prompt is empty")
        if isinstance(prompt, str):
            if raw or not self.chat:
                return prompt
            return self._apply_template(Chat([{"role": "user", "content": prompt}]))
        if all(isinstance(token, Integral) and not isinstance(token, bool) for token in prompt):
            if self._chat_option and not raw:
                raise RowError(f"bad_prompt: {self._chat_option} cannot be added to token ids")
            return [int(token) for token in prompt]
        if raw:
            raise RowError("bad_prompt: expected text or token ids")
        return self._apply_template(Chat(prompt))

    def _apply_template(self, chat: Chat) -> str | list[int]:
        if not self.chat:
            raise RowError("bad_messages: messages need a chat template, and none is in use")
        messages = [_message(message, i) for i, message in enumerate(chat.messages)]
        continues = self._continues(chat)
        if chat.arguments:
            try:
                template = self._tokenizer.get_chat_template()
                refuse_unread(chat.arguments, template, "chat_template_kwargs")
            except BatchspecError as error:
                raise bad_settings(error) from None
        if self._system is not None:
            if messages[0]["role"] == "system":
                raise RowError(
                    "bad_messages: the row has a system message, and prompt.system is set"
                )
            messages = [{"role": "system", "content": self._system}, *messages]
        if continues and messages[-1]["role"] != "assistant":
            raise RowError(
                "bad_messages: continue_final_message needs a last message from the assistant, "
                f"not from {messages[-1]['role']!r}"
            )
        # Text is tokenized in batches, unless the model asks that control tokens in messages be
        # escaped, which can only be done while the template is applied.
        escapes = getattr(self._tokenizer, "sanitize_control_tokens", False)
        try:
            rendered: Any = self._tokenizer.apply_chat_template(
                messages,
                tokenize=escapes,
                return_dict=False,
                add_generation_prompt=chat.add_generation_prompt and not continues,
                continue_final_message=continues,
                **{**self._arguments, **chat.arguments},
                **self._template_names,
            )
        # The template is the model's own program, and may raise anything.
        except Exception as error:
            raise RowError(f"bad_messages: the chat template failed: {error}") from None
        return list(rendered) if escapes else str(rendered)


@dataclass(frozen=True)
class Truncation:
    """Shortens a prompt that is too long, for `prompt.truncate`."""

    side: str  # the side from which tokens are removed
    tokens: int  # the number of tokens that remain
    bos: int | None  # This first token is kept even when cutting from the left.

    def __call__(self, prompt: list[int]) -> list[int]:
        if len(prompt) <= self.tokens:
            return prompt
        heads = {
            "left": int(prompt[0] == self.bos),
            "middle": self.tokens // 2,
            "right": self.tokens,
        }
        head = heads[self.side]
        return prompt[:head] + prompt[len(prompt) - (self.tokens - head) :]


def _message(message: object, index: int) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RowError(f"bad_messages: message {index} has no role")
    message = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in message.items()}
    if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
        raise RowError(f"bad_messages: the content of message {index} is not text")
    # Arrow fills in, as null, the keys that only other messages have.
    return {key: value for key, value in message.items() if value is not None}
