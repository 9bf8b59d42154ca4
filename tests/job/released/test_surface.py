"""surface.txt lists what programs are written against. A line may be added, but never changed.

format_1/surface.txt is that list as release 0.1.0 had it, and is never edited.
"""

import inspect
import json
import sys
from dataclasses import fields, is_dataclass
from pathlib import Path

import pyarrow.parquet as pq

import batchspec
from batchspec.config.keys import GROUPS, default_options, default_settings, group_options
from batchspec.job.recipe import generate
from running import write_prompts

HERE = Path(__file__).parent
PINNED = (HERE / "surface.txt").read_text().splitlines()
RELEASED = (HERE / "format_1" / "surface.txt").read_text().splitlines()
# `auto` is `suffix` unless the checkpoint has a head of its own, and no drafter changes the text.
CHANGED_DEFAULTS = {"api Engine(drafter='suffix')": "api Engine(drafter='auto')"}
EVERY_COLUMN = [
    *("output.token_ids=true", "output.logprobs=true", "output.top_logprobs=2"),
    *("output.prompt_logprobs=true", "output.reasoning=true"),
    *("output.tool_calls=true", "output.messages=true", "output.prompt=true"),
    *("prompt.truncate=left", "prompt.max_tokens=100", "prompt.chat_template_file=tools.jinja"),
]
TOOLS_TEMPLATE = "{{ tools }}{{ messages[-1].content }}"
RECIPE = """
from typing import TypedDict

async def run(row, generate) -> TypedDict("Row", {"own": list[dict[str, str]]}):
    return None
"""


def pinned(kind):
    return [line.removeprefix(f"{kind} ") for line in PINNED if line.startswith(f"{kind} ")]


def arguments(name, function):
    yield f"{'async ' * inspect.iscoroutinefunction(function)}{name}()"
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        where = "" if parameter.kind is parameter.KEYWORD_ONLY else f"#{place} "
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        if parameter.name != "self" and parameter.kind is not parameter.VAR_KEYWORD:
            yield f"{name}({where}{parameter.name}{default})"


def members(name, public):
    given = {field.name for field in fields(public)} if is_dataclass(public) else set()
    for member, value in vars(public).items():
        full = f"{name}.{member}"
        if member in ("__enter__", "__exit__"):
            yield full
        elif (member == "__call__" or not member.startswith("_")) and member not in given:
            yield from arguments(full, value) if callable(value) else [full]


def api():
    for name in batchspec.__all__:
        public = getattr(batchspec, name)
        yield f"class {name}({public.__base__.__name__})"
        if "__init__" in vars(public):
            yield from arguments(name, public)
        yield from members(name, public)


def recipe_api():
    """What a recipe can do with its argument `generate`."""
    yield from members("generate", generate.Generate)
    # A call takes the fields of `Sampling` too, which are pinned with that class.
    yield from (f"keyword of every call: {name}" for name in generate._PROMPT)
    yield from (f"keyword of generate: {name}" for name in generate._LOGPROBS)


def settings():
    common = default_settings()
    yield from (f"{key}={json.dumps(value)}" for key, value in common.items())
    yield from (f"job={job}" for job in group_options("job"))
    for group in GROUPS:
        yield f"{group}={default_options()[group]}"
        for option in group_options(group):
            for key, value in default_settings(**{group: option}).items():
                if key not in common:
                    yield f"{group}={option} {key}={json.dumps(value)}"


def columns(folder):
    (part,) = Path(folder, "data").iterdir()
    return [f"column {field.name}: {field.type}" for field in list(pq.read_schema(part))[2:]]


def output(jobs):
    write_prompts(count=1)
    Path("tools.jinja").write_text(TOOLS_TEMPLATE)
    jobs.run(*EVERY_COLUMN)
    (part,) = Path("out/data").iterdir()
    footer = json.loads(pq.read_metadata(part).metadata[b"batchspec"])
    return columns("out") + [f"footer {key}" for key in footer]


def test_all_of_the_released_surface_is_still_there():
    released = [CHANGED_DEFAULTS.get(line, line) for line in RELEASED]
    assert not set(released) - set(PINNED)
    in_order = [line for line in released if line.startswith("output column ")]
    assert [line for line in PINNED if line in in_order] == in_order


def test_the_python_api():
    assert sorted(api()) == sorted(pinned("api"))


def test_what_a_recipe_can_call():
    assert sorted(recipe_api()) == sorted(pinned("recipe_api"))


def test_the_settings_and_their_defaults():
    assert sorted(settings()) == sorted(pinned("setting"))


def test_the_columns_in_their_order_and_the_footer(jobs):
    assert output(jobs) == pinned("output")


def test_the_columns_of_a_recipe_and_of_scoring(jobs, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    write_prompts(count=1)
    Path("r.py").write_text(RECIPE)
    jobs.run("recipe.function=r.py:run", "output.dir=recipe")
    score = ["command=score", "score.column=prompt", "score.choices=[a,b]", "output.top_logprobs=1"]
    jobs.run(*score, "sampling.max_tokens=1024", "output.dir=score")
    shared = [line for line in pinned("output")[:14] if line != "column completion: string"]
    for kind in ("recipe", "score"):
        assert columns(kind) == shared + pinned(f"{kind}_output")
