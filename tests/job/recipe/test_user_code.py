"""Recipes as people write them: with libraries, retries, threads and processes of their own."""

import os
import signal
import subprocess
from pathlib import Path

import faults
from running import read_rows, write_prompts


def test_a_pydantic_model_is_a_schema_and_a_result_under_postponed_annotations(recipe):
    Path("r.py").write_text(
        "from __future__ import annotations\n"
        "from functools import partial\n"
        "from pydantic import BaseModel, Field\n"
        "class Verdict(BaseModel, extra='forbid'):\n"
        "    ok: bool = Field(description='whether it is right')\n"
        "class Judged(BaseModel):\n"
        "    verdicts: list[Verdict]\n"
        "async def judge(row: OnlyForTypeCheckers, generate, tokens) -> Judged | None:\n"
        "    answer = await generate('x', json_schema=Verdict, max_tokens=tokens)\n"
        "    return Judged(verdicts=[Verdict.model_validate_json(answer.text)])\n"
        "run = partial(judge, tokens=100)\n"
    )
    (row,) = recipe(None, "sampling.ignore_eos=false", rows=1)
    assert row["verdicts"] in ([{"ok": True}], [{"ok": False}])


def test_an_error_names_its_cause_through_task_groups_decorators_and_retries(recipe):
    source = """
    from functools import wraps

    exec(compile('''
    def wrapped(function):
        @wraps(function)
        async def call(*arguments):
            try:
                return await function(*arguments)
            except ZeroDivisionError as error:
                failure = error
            raise RuntimeError("gave up") from failure
        return call
    ''', "library.py", "exec"))

    async def lookup(row):
        row["missing"]

    @wrapped
    async def run(row, generate) -> Texts:
        if row["id"] < 2:
            async with asyncio.TaskGroup() as group:
                group.create_task(generate("x" * 300) if row["id"] else lookup(row))
        1 / (row["id"] - 2)
        while True:
            try:
                await generate("x" * 300 if row["id"] == 3 else None)
            except Exception:
                continue
    """
    rows = recipe(source, "recipe.max_calls=5", "recipe.timeout_seconds=30", rows=5)
    assert [row["error"][:30] for row in rows] == [
        "recipe_error: KeyError: 'missi",
        "prompt_too_long: 319 tokens le",
        "recipe_error: ZeroDivisionErro",
        *["too_many_calls: the sample nee"] * 2,
    ]


def test_a_thread_can_hand_a_call_to_the_loop(recipe):
    source = """
    async def run(row, generate) -> Texts:
        loop = asyncio.get_running_loop()
        handed = lambda: asyncio.run_coroutine_threadsafe(generate("x", seed=1), loop).result()
        answer = await asyncio.to_thread(handed)
        if row["id"]:
            await asyncio.to_thread(lambda: asyncio.run(generate("x")))
        return Texts([answer.text, (await generate("x", seed=1)).text])
    """
    good, bad = recipe(source, rows=2)
    assert good["texts"][0] == good["texts"][1]
    assert "use asyncio.run_coroutine_threadsafe" in bad["error"]


def test_a_preview_stops_at_the_first_call_whatever_the_recipe_catches(jobs):
    write_prompts(count=3)
    Path("r.py").write_text(
        "from typing import TypedDict\n"
        "async def run(row, generate) -> TypedDict('Result', {'text': str}):\n"
        "    try:\n"
        "        await generate(row['prompt'])\n"
        "    except Exception:\n"
        "        open('went on', 'w').close()\n"
    )
    printed = jobs.run("recipe.function=r.py:run", "command=preview", "recipe.concurrency=1")
    assert "[user]row 2" in printed and not Path("went on").exists()


PROCESSES = """
import asyncio, multiprocessing, time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

@dataclass
class Checked:
    value: int

def check(number):
    time.sleep(600 * (number == 2))
    return Checked(number)

def terminated():
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
    worker.start(), time.sleep(0.2), worker.terminate(), worker.join()
    return Checked(worker.exitcode)

pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

async def run(row, generate) -> Checked:
    if row["id"] == 0:
        return await asyncio.to_thread(terminated)
    work = asyncio.get_running_loop().run_in_executor(pool, check, row["id"])
    return await asyncio.wait_for(work, 0.2 if row["id"] == 2 else None)
"""


def test_workers_can_be_spawned_and_terminated_and_a_hung_one_does_not_keep_the_job_alive(jobs):
    write_prompts(count=3)
    Path("checks.py").write_text(PROCESSES)
    command = jobs.command("recipe.function=checks.py:run", "recipe.concurrency=1")
    subprocess.run(command, check=True, timeout=120, capture_output=True)
    assert [row["value"] for row in read_rows()] == [-signal.SIGTERM, 1, None]


def test_a_tool_that_dies_of_the_jobs_own_stop_signal_leaves_no_row(jobs):
    write_prompts(count=1)
    Path("r.py").write_text(
        "import asyncio, os, pathlib, typing\n"
        "async def run(row, generate) -> typing.TypedDict('Result', {'passed': bool}):\n"
        "    tool = await asyncio.create_subprocess_exec('sleep', '100')\n"
        "    pathlib.Path(f'tool.{tool.pid}').touch()\n"
        "    return {'passed': await tool.wait() == 0}\n"
    )
    job = faults.start(jobs.arguments("recipe.function=r.py:run"))
    faults.wait_for(lambda: list(Path().glob("tool.*")))
    os.kill(int(next(Path().glob("tool.*")).suffix[1:]), signal.SIGTERM)
    job.terminate()
    assert faults.finish(job) == 75
    assert read_rows() == []
