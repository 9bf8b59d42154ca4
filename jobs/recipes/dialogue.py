"""A dialogue in which the model plays both the assistant and the user."""

from typing import TypedDict

USER = "You are a curious user. Reply with one short follow-up question, and nothing else."
OTHER_SIDE = {"user": "assistant", "assistant": "user"}


class Dialogue(TypedDict):
    messages: list[dict[str, str]]


async def talk(row, generate, turns: int) -> Dialogue:
    messages = [{"role": "user", "content": row["prompt"]}]
    for turn in range(turns):
        if turn:
            # The user's side sees the roles swapped. Both histories only grow, and so are cached.
            swapped = [{"role": OTHER_SIDE[m["role"]], "content": m["content"]} for m in messages]
            opening = {"role": "user", "content": "What would you like to know?"}
            question = await generate([opening, *swapped], system=USER)
            messages.append({"role": "user", "content": question.text})
        messages.append((await generate(messages)).message)
    return {"messages": messages}
