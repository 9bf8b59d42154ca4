"""Magpie: the model continues an empty user turn into an instruction, and then answers it."""

from dataclasses import dataclass
from functools import cache

MARK = "<instruction>"


@dataclass
class Pair:
    messages: list[dict[str, str]]


@cache
def opening(tokenizer) -> str:
    """What the chat template writes before the user's first word."""
    chat = [{"role": "user", "content": MARK}]
    return tokenizer.apply_chat_template(chat, tokenize=False).partition(MARK)[0]


async def magpie(row, generate, instruction_tokens: int) -> Pair | None:
    written = await generate(
        opening(generate.tokenizer),
        chat=False,
        add_special_tokens=False,
        temperature=1.0,
        max_tokens=instruction_tokens,
    )
    if written.finish_reason != "stop" or not written.text.strip():
        return None
    question = {"role": "user", "content": written.text.strip()}
    answer = await generate([question])
    return Pair([question, answer.message]) if answer.finish_reason == "stop" else None
