"""A tool loop: runs the model's calls and shows it the results, until it answers."""

import operator
from dataclasses import dataclass
from typing import Any

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def calculate(left: float, operation: str, right: float) -> float:
    """Does one step of arithmetic.

    Args:
        left: The first number.
        operation: What to do with the two. (choices: ["+", "-", "*", "/"])
        right: The second number.
    """
    return OPERATIONS[operation](float(left), float(right))


TOOLS = {"calculate": calculate}


@dataclass
class Trace:
    messages: list[dict[str, Any]]
    answer: str


def result_of(call: dict[str, Any]) -> str:
    """A tool that blocks would run as `await asyncio.to_thread(result_of, call)`."""
    try:
        return str(TOOLS[call["function"]["name"]](**call["function"]["arguments"]))
    except (KeyError, TypeError, ValueError, ArithmeticError) as error:
        return f"The call failed: {error!r}"  # The model gets a chance to correct it.


async def use_tools(row, generate, turns: int) -> Trace | None:
    messages = [{"role": "user", "content": row["question"]}]
    for _ in range(turns):
        reply = await generate(messages, tools=list(TOOLS.values()))
        messages.append(reply.message)
        if not reply.tool_calls:
            return Trace(messages, reply.text) if reply.finish_reason == "stop" else None
        for call in reply.tool_calls:
            messages.append(
                {"role": "tool", "tool_call_id": call["id"], "content": result_of(call)}
            )
    return None
