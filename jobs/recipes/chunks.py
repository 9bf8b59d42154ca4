"""Rephrases a document of any length: its chunks run side by side, and are joined in order."""

import asyncio
from dataclasses import dataclass

INSTRUCTION = "Rewrite this passage in plain language, and keep every fact:\n\n"


@dataclass
class Rephrased:
    rephrased: str
    chunks: int


def split(text: str, tokenizer, size: int) -> list[str]:
    """Cuts after at most `size` tokens: at a paragraph's end if there is one, else a sentence's."""
    spans = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    starts = [start for start, _ in spans["offset_mapping"]]
    chunks, begin, token = [], 0, 0
    while token + size < len(starts):
        window = text[begin : starts[token + size]]
        ends = (window.rfind(mark, len(window) // 2) + 1 for mark in ("\n\n", ". ", " "))
        end = begin + (next(filter(None, ends), None) or max(len(window), 1))
        chunks.append(text[begin:end])
        begin = end
        while token < len(starts) and starts[token] < begin:
            token += 1
    return [chunk.strip() for chunk in [*chunks, text[begin:]] if chunk.strip()]


async def rephrase(row, generate, chunk_tokens: int) -> Rephrased | None:
    chunks = split(row["text"], generate.tokenizer, chunk_tokens)
    parts = await asyncio.gather(*(generate(INSTRUCTION + chunk) for chunk in chunks))
    if not parts or any(part.finish_reason != "stop" for part in parts):
        return None  # A part that was cut off would leave a gap in the middle of the text.
    return Rephrased("\n\n".join(part.text for part in parts), len(chunks))
