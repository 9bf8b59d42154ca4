"""surface.txt lists what programs are written against. A line may be added, but never changed."""

import inspect
import json
from dataclasses import fields, is_dataclass
from pathlib import Path

import pyarrow.parquet as pq

import batchspec
from batchspec.config.keys import GROUPS, default_settings, group_options
from running import write_prompts

PINNED = Path(__file__).with_name("surface.txt").read_text().splitlines()
EVERY_COLUMN = [
    *("output.token_ids=true", "output.logprobs=true", "output.top_logprobs=2"),
    *("output.prompt_logprobs=true", "output.reasoning=true"),
    *("prompt.truncate=left", "prompt.max_tokens=100"),
]


def pinned(kind):
    return [line.removeprefix(f"{kind} ") for line in PINNED if line.startswith(f"{kind} ")]


def arguments(name, function):
    yield f"{name}()"
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        where = "" if parameter.kind is parameter.KEYWORD_ONLY else f"#{place} "
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        if parameter.name != "self":
            yield f"{name}({where}{parameter.name}{default})"


def api():
    for name in batchspec.__all__:
        public = getattr(batchspec, name)
        yield f"class {name}({public.__base__.__name__})"
        if "__init__" in vars(public):
            yield from arguments(name, public)
        given = {field.name for field in fields(public)} if is_dataclass(public) else set()
        for member, value in vars(public).items():
            if not member.startswith("_") and member not in given:
                full = f"{name}.{member}"
                yield from arguments(full, value) if callable(value) else [full]


def settings():
    common = default_settings()
    yield from (f"{key}={json.dumps(value)}" for key, value in common.items())
    yield from (f"job={job}" for job in group_options("job"))
    for group in GROUPS:
        for option in group_options(group):
            for key, value in default_settings(**{group: option}).items():
                if key not in common:
                    yield f"{group}={option} {key}={json.dumps(value)}"


def output(jobs):
    write_prompts(count=1)
    jobs.run(*EVERY_COLUMN)
    (part,) = Path("out/data").iterdir()
    yield from (f"column {field.name}: {field.type}" for field in list(pq.read_schema(part))[2:])
    yield from (
        f"footer {key}" for key in json.loads(pq.read_metadata(part).metadata[b"batchspec"])
    )


def test_the_python_api():
    assert sorted(api()) == sorted(pinned("api"))


def test_the_settings_and_their_defaults():
    assert sorted(settings()) == sorted(pinned("setting"))


def test_the_columns_in_their_order_and_the_footer(jobs):
    assert list(output(jobs)) == pinned("output")
