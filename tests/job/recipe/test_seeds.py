"""What a call's noise depends on, and what it must not depend on."""

import asyncio

from batchspec.job.recipe.event_loop import RecipeLoop
from batchspec.job.recipe.seeds import Lineage

# With `busy`, the recipe also does things that have no bearing on the calls that it returns.
ASIDES = """
async def ask(generate):
    return await generate("same")

async def run(row, generate, busy) -> Texts:
    if busy:
        await asyncio.create_task(asyncio.sleep(0))  # A library starts a task of its own.
    answers = [await generate("same")]
    if busy:
        await generate("other")
        await generate("same", max_tokens=2)
    answers.append(await generate("same"))
    settings = [("top_k", 200), ("max_tokens", 7)]
    answers.append(await generate("same", **dict(settings[:: -1 if busy else 1])))
    answers += await asyncio.gather(ask(generate), ask(generate))
    return Texts([answer.text for answer in answers])
"""


def test_a_calls_noise_follows_the_seed_and_not_what_else_the_recipe_does(recipe):
    def texts(out, *settings):
        return recipe(ASIDES, *settings, out=out, rows=1)[0]["texts"]

    quiet = texts("quiet", "recipe.args.busy=false")
    assert texts("busy", "recipe.args.busy=true") == quiet
    assert len({*quiet, *texts("reseeded", "recipe.args.busy=false", "sampling.seed=1")}) == 10


def test_a_call_with_its_own_seed_leaves_the_next_one_as_the_first(recipe):
    (row,) = recipe(
        """
        async def run(row, generate) -> Texts:
            answers = [await generate("same", seed=0), await generate("same")]
            return Texts([answer.text for answer in answers])
        """,
        rows=1,
    )
    assert len(set(row["texts"])) == 1


def test_the_order_in_which_as_completed_starts_tasks_moves_no_descendants_name():
    def names(questions):
        async def ask(question):
            return question, loop.lineages[asyncio.current_task()].call(question)

        async def branch(question):
            return await asyncio.create_task(ask(question))

        async def run():
            loop.lineages[asyncio.current_task()] = Lineage()
            # Each `as_completed` gets one task, so that the test decides their order.
            return dict([await next(iter(asyncio.as_completed([branch(q)]))) for q in questions])

        with RecipeLoop() as loop:
            return asyncio.run_coroutine_threadsafe(run(), loop.loop).result(60)

    assert names([b"a", b"b"]) == names([b"b", b"a"])


def test_a_sample_has_reacted_to_one_answer_before_it_gets_the_next(recipe):
    (row,) = recipe(
        """
        async def note(answer, name, depth, into):
            await answer
            for _ in range(depth):  # Each task that an answer passes through takes such a turn.
                await asyncio.sleep(0)
            into.append(name)

        async def run(row, generate) -> Texts:
            order, slow, quick = [], generate("a", max_tokens=8), generate("b", max_tokens=1)
            await asyncio.gather(note(slow, "slow", 8, order), note(quick, "quick", 0, order))
            return Texts(order)
        """,
        rows=1,
    )
    assert row["texts"] == ["slow", "quick"]
