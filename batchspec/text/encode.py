"""From a prompt (text, messages or token ids) to the token ids that the model reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from batchspec.core.errors import BatchspecError, RowError, bad_settings, prompt_too_long
from batchspec.core.schema import FLAG
from batchspec.text.chat.arguments import reads, refuse_unread, template_arguments
from batchspec.text.chat.messages import Message, standard_messages, text_of, transposed
from batchspec.text.chat.render import ChatRenderer
from batchspec.text.chat.tools import Tool, standard_tools
from batchspec.text.truncate import Truncation

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


# Text of more than `_FREE_CHARACTERS` is costly to tokenize. With truncation, only its two ends are
# tokenized. Without, it fails at once if it has over `_TOKEN_CHARACTERS` for each token of context.
_FREE_CHARACTERS, _TOKEN_CHARACTERS = 2**20, 32


@dataclass(frozen=True, slots=True)
class Chat:
    """Messages with options of their own, which take precedence over the encoder's."""

    messages: Sequence[object]
    arguments: Mapping[str, Any] = field(default_factory=dict)
    continue_final_message: bool | None = None
    add_generation_prompt: bool = True  # It is ignored when the final message is continued.
    tools: Sequence[Tool] | None = None  # These come from `standard_tools`.


@dataclass(frozen=True, slots=True)
class Raw:
    """Text or token ids that bypass the chat template and its options."""

    prompt: object
    add_special_tokens: bool


class PromptEncoder:
    """Applies the chat template and tokenizes. The options mean what the `prompt.*` keys do."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        *,
        chat: bool | None = None,
        system: str | None = None,
        add_special_tokens: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        sanitize_control_tokens: bool | None = None,
        tools: object = None,  # for prompts without their own; see `standard_tools`
        now: datetime | None = None,  # the date that chat templates see, instead of the clock's
        context: int | None = None,  # A prompt that would fill this context is an error.
        version: int = 2,  # See `PromptOptions.version`.
    ) -> None:
        flags = {
            "chat": chat,
            "add_special_tokens": add_special_tokens,
            "sanitize_control_tokens": sanitize_control_tokens,
        }
        for name, flag in flags.items():
            FLAG.check(f"prompt.{name}", False if flag is None else flag)
        FLAG.check("prompt.continue_final_message", continue_final_message)
        self._arguments = template_arguments(chat_template_kwargs, "prompt.chat_template_kwargs")
        self._continue = continue_final_message
        self._tools = standard_tools(tools, "prompt.tools")
        has_template = bool(tokenizer.chat_template)
        if chat and not has_template:
            raise BatchspecError("prompt.chat is true, but the model has no chat template")
        self.chat = has_template if chat is None else chat
        given = {
            "prompt.system": system is not None,
            "prompt.chat_template_kwargs": self._arguments,
            "prompt.continue_final_message": continue_final_message,
            "prompt.tools": self._tools,
        }
        self._chat_option = next((key for key, value in given.items() if value), None)
        if self._chat_option and not self.chat:
            raise BatchspecError(f"{self._chat_option} needs a chat template, and none is in use")
        if sanitize_control_tokens and not self.chat:
            raise BatchspecError(
                "prompt.sanitize_control_tokens needs a chat template, and none is in use"
            )
        sanitize = sanitize_control_tokens is not False
        self._renderer = ChatRenderer(tokenizer, now, sanitize, version) if self.chat else None
        if self._renderer and self._arguments:
            refuse_unread(self._arguments, self._renderer.template, "prompt.chat_template_kwargs")
        if add_special_tokens and self.chat:
            raise BatchspecError(
                "prompt.add_special_tokens applies to raw text, since a chat template writes its "
                "own; set prompt.chat=false"
            )
        self._tokenizer, self._system, self._context = tokenizer, system, context
        self._add_special_tokens = not self.chat and add_special_tokens is not False
        self._version = version
        self._control_tokens = self._renderer.control_tokens if self._renderer else None
        self._now, self._sanitize = now, sanitize
        if self._tools:
            self.check_takes_tools()

    def check_takes_tools(self) -> None:
        if not self.chat:
            raise BatchspecError("tools need a chat template, and none is in use")
        if not reads(self._tool_renderer.template, "tools"):
            raise BatchspecError(
                "the chat template never reads tools, so the model would not see them; "
                "prompt.chat_template_file names another template"
            )

    def with_tools(self, prompt: object, tools: object) -> object:
        """Gives one prompt its own tools, in a form that `standard_tools` takes.

        None leaves it the encoder's. Unfit tools, or an unfit prompt, give a RowError.
        """
        if tools is None or isinstance(prompt, RowError):
            return prompt
        try:
            own = standard_tools(tools)
            if chat := self._as_chat(prompt):
                return replace(chat, tools=own)
            if own and prompt not in (None, ""):
                self.check_takes_tools()
                return RowError("bad_prompt: tools can be added only to text or messages")
        except BatchspecError as error:
            return bad_settings(error)
        except RowError as error:
            return error.with_traceback(None)
        return prompt

    def tools_of(self, prompt: Any) -> Sequence[Tool]:
        """The tools that the model is offered in a valid prompt."""
        chat = self._as_chat(prompt)
        return () if chat is None else self._tools if chat.tools is None else chat.tools

    def conversation(self, prompt: Any) -> tuple[list[Message], bool] | None:
        """A valid prompt's messages, if it has any, and whether the last one is continued."""
        chat = self._as_chat(prompt)
        return None if chat is None else (self._messages(chat), self._continues(chat))

    @property
    def example_call(self) -> tuple[str, str] | None:
        """A function's name, and a conversation in which the chat template prints a call to it."""
        return self._tool_renderer.example_call if self.chat else None

    @cached_property
    def _tool_renderer(self) -> ChatRenderer:
        if self._renderer and isinstance(self._tokenizer.chat_template, str):
            return self._renderer
        return ChatRenderer(self._tokenizer, self._now, self._sanitize, self._version, True)

    def encode(self, prompts: Sequence[object]) -> list[list[int] | RowError]:
        """Tokenize each prompt. An unusable one gives a RowError, and a RowError passes through."""
        return [tokens for tokens, _ in self.encode_truncated(prompts, None)]

    def encode_truncated(
        self, prompts: Sequence[object], truncation: Truncation | None
    ) -> list[tuple[list[int] | RowError, int]]:
        """Like `encode`, but each result comes with the number of tokens that were removed."""
        # An item is text until it has been tokenized, and then token ids or a RowError.
        rendered = [self._render_or_fail(prompt) for prompt in prompts]
        removed = [0] * len(prompts)
        for i, text in enumerate(rendered):
            huge = isinstance(text, str) and len(text) > _FREE_CHARACTERS
            if truncation and huge and self._version > 1:
                rendered[i], removed[i] = truncation.without_middle(str(text), self._count)
        usual = self._add_special_tokens
        special = [p.add_special_tokens if isinstance(p, Raw) else usual for p in prompts]
        rendered = [self._tokenize_alone(*pair) for pair in zip(rendered, special, strict=True)]
        # The remaining texts go to the tokenizer in one batch for each `add_special_tokens`.
        pairs = list(zip(rendered, special, strict=True))
        texts = {s: [t for t, own in pairs if own == s and isinstance(t, str)] for s in {*special}}
        encoded = {s: iter(self._tokenize(group, s)) for s, group in texts.items() if group}
        results: list[tuple[list[int] | RowError, int]] = []
        for (item, s), skipped in zip(pairs, removed, strict=True):
            tokens = next(encoded[s]) if isinstance(item, str) else item
            if isinstance(tokens, RowError):
                results.append((tokens, 0))
            else:
                kept = truncation(tokens) if truncation else tokens
                results.append((self._check_length(kept), skipped + len(tokens) - len(kept)))
        return results

    def opens_turn(self, prompt: Any) -> bool:
        """Tells whether a valid prompt ends by opening a new message from the assistant."""
        chat = self._as_chat(prompt)
        return chat is not None and chat.add_generation_prompt and not self._continues(chat)

    def continued(self, prompt: Any) -> str:
        """The text of the message that a valid prompt's completion continues, or "" if none."""
        chat = self._as_chat(prompt)
        if chat is None or not self._continues(chat):
            return ""
        return text_of(standard_messages(chat.messages[-1:])[0])

    def _as_chat(self, prompt: Any) -> Chat | None:
        """The conversation in a prompt, or None if the prompt is something else."""
        if isinstance(prompt, Chat):
            return prompt
        if isinstance(prompt, str):
            return Chat([{"role": "user", "content": prompt}]) if prompt and self.chat else None
        if isinstance(prompt, Mapping):
            prompt = transposed(prompt)
        is_list = isinstance(prompt, list | tuple | np.ndarray)
        return Chat(prompt) if is_list and not _is_ids(prompt) else None

    def _continues(self, chat: Chat) -> bool:
        own = chat.continue_final_message
        return self._continue if own is None else own

    def _check_length(self, tokens: list[int]) -> list[int] | RowError:
        if self._context is not None and len(tokens) >= self._context:
            return prompt_too_long(f"{len(tokens)} tokens", self._context)
        return tokens or RowError("empty_prompt: it has no tokens")

    def _count(self, text: str) -> int:
        tokens = self._tokenize_alone(text, False)
        return len(tokens if isinstance(tokens, list) else self._tokenize([text], False)[0])

    def _tokenize_alone(
        self, item: str | list[int] | RowError, special: bool
    ) -> str | list[int] | RowError:
        """Tokenizes a text that cannot join a batch, and returns any other item as it is."""
        if not isinstance(item, str):
            return item
        if self._control_tokens and self._control_tokens.first_hidden(item):
            try:
                return self._control_tokens.tokenize(item)
            except RowError as error:
                return error.with_traceback(None)
        # The tokenizer needs hundreds of bytes for each token, and holds a whole batch's at once.
        return self._tokenize([item], special)[0] if len(item) > _FREE_CHARACTERS // 8 else item

    def _tokenize(self, texts: list[str], special: bool) -> list[list[int]]:
        encoded: list[list[int]] = self._tokenizer(
            texts,
            add_special_tokens=special,
            return_attention_mask=False,
            verbose=False,
        )["input_ids"]
        bos, bos_id = self._tokenizer.bos_token, self._tokenizer.bos_token_id
        if special and bos:  # Text that spells its own BOS does not get a second.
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
        except (UnicodeEncodeError, RecursionError) as error:
            return RowError(f"bad_prompt: {error}")
        except RowError as error:
            return error.with_traceback(None)
        return rendered

    def _render(self, prompt: object) -> str | list[int]:
        if isinstance(prompt, RowError):
            raise prompt
        if chat := self._as_chat(prompt):
            return self._apply_template(chat)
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
            return prompt
        if not _is_ids(prompt):
            raise RowError("bad_prompt: expected text or token ids")
        if self._chat_option and not raw:
            raise RowError(f"bad_prompt: {self._chat_option} cannot be added to token ids")
        return [int(token) for token in prompt]

    def _apply_template(self, chat: Chat) -> str | list[int]:
        if self._renderer is None:
            raise RowError("bad_messages: messages need a chat template, and none is in use")
        messages = self._messages(chat)
        continues = self._continues(chat)
        tools = self.tools_of(chat)
        renderer = self._tool_renderer if tools else self._renderer
        try:
            if chat.arguments:
                refuse_unread(chat.arguments, renderer.template, "chat_template_kwargs")
            if tools:
                self.check_takes_tools()
        except BatchspecError as error:
            raise bad_settings(error) from None
        if continues and messages[-1]["role"] != "assistant":
            raise RowError(
                "bad_messages: continue_final_message needs a last message from the assistant, "
                f"not from {messages[-1]['role']!r}"
            )
        options = {
            "tools": list(tools) or None,
            "add_generation_prompt": chat.add_generation_prompt and not continues,
            "continue_final_message": continues,
        }
        return renderer.render(messages, {**self._arguments, **chat.arguments, **options})

    def _messages(self, chat: Chat) -> list[Message]:
        messages = standard_messages(chat.messages)
        if self._system is None:
            return messages
        role = messages[0]["role"]
        if role == "system" or (role == "developer" and self._version > 1):
            raise RowError("bad_messages: the row has a system message, and prompt.system is set")
        return [{"role": "system", "content": self._system}, *messages]


def _is_ids(prompt: Sequence[object]) -> bool:
    return all(isinstance(token, Integral) and not isinstance(token, bool) for token in prompt)
