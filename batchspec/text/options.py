"""How a job's rows become prompts: the settings under `prompt`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any

from batchspec.core.errors import BatchspecError
from batchspec.core.schema import Flag, PathText, Syntax, Text, one_of, validate, whole
from batchspec.text.chat.arguments import check_recordable, reads, template_arguments
from batchspec.text.encode import PromptEncoder
from batchspec.text.template import template_columns
from batchspec.text.truncate import SIDES

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True, kw_only=True)
class PromptOptions:
    column: Text | None = None
    template: Annotated[str | None, Syntax.VERBATIM] = None
    system: Annotated[str | None, Syntax.VERBATIM] = None
    chat: Flag | None = None
    chat_template_kwargs: Annotated[Mapping[str, Any] | None, Syntax.MAPPING] = None
    continue_final_message: Flag = False
    add_special_tokens: Flag | None = None
    truncate: Annotated[str | None, one_of(*SIDES)] = None
    max_tokens: Annotated[int | None, whole(2, 2**31 - 1)] = None
    sanitize_control_tokens: Flag | None = None
    parse_json: Flag | None = None
    tools: PathText | None = None  # It holds a column's name, or the JSON list that a file gave.
    # This is the text of `prompt.chat_template_file`.
    chat_template: str | None = field(default=None, metadata={"settable": False})
    # This is the version of the rules that turn rows into prompts and tokens into answers. It is
    # pinned, but no key sets it: a job keeps the rules of the release that started it.
    version: int = field(default=2, metadata={"settable": False})

    def __post_init__(self) -> None:
        validate(self, "prompt")
        if self.column is not None and self.template is not None:
            raise BatchspecError("set prompt.column or a template, not both")
        if self.column is None and self.template is None:
            object.__setattr__(self, "column", "prompt")
        arguments = template_arguments(self.chat_template_kwargs, "prompt.chat_template_kwargs")
        check_recordable(arguments, "prompt.chat_template_kwargs")
        object.__setattr__(self, "chat_template_kwargs", arguments or None)
        if self.continue_final_message and self.template is not None:
            raise BatchspecError(
                "prompt.continue_final_message needs a column of messages, and prompt.template "
                "writes one user message"
            )
        if self.parse_json and self.template is not None:
            raise BatchspecError("prompt.parse_json applies to prompt.column, not to a template")
        if self.truncate is None and self.max_tokens is not None:
            raise BatchspecError(
                "prompt.max_tokens is the length to truncate to: set prompt.truncate"
            )
        if self.template is not None:
            template_columns(self.template)  # This call raises if the syntax is wrong.
        if self.chat is False and (self.tools or self.chat_template is not None):
            key = "tools" if self.tools else "chat_template_file"
            raise BatchspecError(f"prompt.{key} does not apply with prompt.chat=false")
        if self.chat_template is not None and not reads(self.chat_template, "messages"):
            raise BatchspecError(
                "prompt.chat_template_file is not a chat template: it never reads messages"
            )

    @property
    def tools_column(self) -> str | None:
        return self.tools if self.tools and not self.tools.startswith("[") else None

    @property
    def columns(self) -> list[str]:
        """The input columns that the prompt reads."""
        return [str(self.column)] if self.template is None else template_columns(self.template)

    def adapted(self, tokenizer: "PreTrainedTokenizerBase") -> "PreTrainedTokenizerBase":
        """Gives the tokenizer the job's own chat template, if there is one, and returns it."""
        tokenizer.chat_template = self.chat_template or tokenizer.chat_template
        return tokenizer

    def encoder(
        self, tokenizer: "PreTrainedTokenizerBase", now: datetime | None, context: int | None
    ) -> PromptEncoder:
        # Version 1 knew only a template that transformers had loaded with the tokenizer.
        unknown = self.version == 1 and not tokenizer.init_kwargs.get("chat_template")
        return PromptEncoder(
            self.adapted(tokenizer),
            chat=False if unknown else self.chat,
            system=self.system,
            add_special_tokens=self.add_special_tokens,
            chat_template_kwargs=self.chat_template_kwargs,
            continue_final_message=self.continue_final_message,
            sanitize_control_tokens=self.sanitize_control_tokens,
            tools=None if self.tools_column else self.tools or None,
            now=now,
            context=context,
            version=self.version,
        )
