"""Rejection sampling: keeps the first solution whose final number is the row's answer."""

import re
from dataclasses import dataclass
from decimal import Decimal


@dataclass
class Solved:
    solution: str
    attempts: int


def final_number(text: str) -> Decimal | None:
    numbers = re.findall(r"-?\d[\d,]*(?:\.\d+)?", text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


async def solve(row, generate, tries: int) -> Solved | None:
    expected = final_number(str(row["answer"]))
    if expected is None:
        raise ValueError("the reference answer has no number")
    for attempt in range(tries):
        answer = await generate(row["question"])
        if answer.finish_reason == "stop" and final_number(answer.text) == expected:
            return Solved(answer.text, attempt + 1)
    return None
