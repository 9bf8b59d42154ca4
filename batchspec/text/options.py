"""How a job's rows become prompts: the settings under `prompt`."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

from batchspec.core.errors import BatchspecError
from batchspec.core.options import check_choice, check_flag, check_whole
from batchspec.text.chat_template import check_recordable, template_arguments
from batchspec.text.encode import SIDES, PromptEncoder
from batchspec.text.template import template_columns

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True, kw_only=True)
class PromptOptions:
    column: str | None = None
    template: str | None = None
    system: str | None = None
    chat: bool | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    truncate: str | None = None
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        if self.column is not None and self.template is not None:
            raise BatchspecError("set prompt.column or a template, not both")
        if self.column is None and self.template is None:
            object.__setattr__(self, "column", "prompt")
        for name in ("chat", "add_special_tokens"):
            if getattr(self, name) is not None:
                check_flag(f"prompt.{name}", getattr(self, name))
        check_flag("prompt.continue_final_message", self.continue_final_message)
        arguments = template_arguments(self.chat_template_kwargs, "prompt.chat_template_kwargs")
        check_recordable(arguments, "prompt.chat_template_kwargs")
        object.__setattr__(self, "chat_template_kwargs", arguments or None)
        if self.continue_final_message and self.template is not None:
            raise BatchspecError(
                "prompt.continue_final_message needs a column of messages, and prompt.template "
                "writes one user message"
            )
        if self.truncate is not None:
            check_choice("prompt.truncate", self.truncate, SIDES)
        elif self.max_tokens is not None:
            raise BatchspecError(
                "prompt.max_tokens is the length to truncate to: set prompt.truncate"
            )
        check_whole("prompt.max_tokens", self.max_tokens, 2, 2**31 - 1, None)
        if self.template is not None:
            template_columns(self.template)  # checks its syntax

    @property
    def columns(self) -> list[str]:
        """Those that the prompt names."""
        return [str(self.column)] if self.template is None else template_columns(self.template)

    def encoder(
        self, tokenizer: "PreTrainedTokenizerBase", now: datetime | None, context: int | None
    ) -> PromptEncoder:
        return PromptEncoder(
            tokenizer,
            chat=self.chat,
            system=self.system,
            add_special_tokens=self.add_special_tokens,
            chat_template_kwargs=self.chat_template_kwargs,
            continue_final_message=self.continue_final_message,
            now=now,
            context=context,
        )
