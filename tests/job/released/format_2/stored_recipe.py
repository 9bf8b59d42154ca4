"""It gets noise in every way that a recipe can. The stored job pins this file's text."""

import asyncio
from dataclasses import dataclass
from typing import Any


@dataclass
class Explored:
    tokens: list[list[int]]
    messages: list[dict[str, str]]
    facts: dict[str, Any]


async def branch(generate, prompt):
    return await generate(prompt)


async def explore(row, generate, branches: int) -> Explored | None:
    topic = row["topic"]
    answers = [await generate(topic), await generate(topic), await generate(topic, top_k=50)]
    answers.append(await generate(topic, seed=3))
    answers += await asyncio.gather(*(branch(generate, topic) for _ in range(branches)))
    unordered = [branch(generate, f"{topic} {index}") for index in range(branches)]
    arrived = [await each for each in asyncio.as_completed(unordered)]
    answers += sorted(arrived, key=lambda answer: answer.token_ids)
    if topic == "rien":
        return None
    tokens = [answer.token_ids for answer in answers]
    return Explored(tokens, [answers[0].message], {"language": row["language"]})
