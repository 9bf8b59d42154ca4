"""`--help`: usage and examples, then what each command and key means."""

import json
import re
import textwrap
from collections.abc import Mapping

from batchspec.config.meanings import Key, command_meanings, documented_keys

_WIDTH = 100
_USAGE = """\
Usage: python -m batchspec [options] job=COMMAND [key=value ...]
       python -m batchspec [options] job=FILE.yaml [command=COMMAND] [key=value ...]

Examples:
  python -m batchspec job=demo
  python -m batchspec job=generate model.name=NAME input.path=prompts.parquet output.dir=out
  python -m batchspec job=my_job.yaml command=estimate estimate.hours=2
  python -m batchspec job=my_job.yaml launcher=slurm shard.count=100
  python -m batchspec job=my_job.yaml command=status
  python -m batchspec -m job=my_job.yaml sampling.seed=1,2,3 'output.dir=out/${sampling.seed}'

Options:
  -m, --multirun           Runs each combination of key=a,b,c in turn, each in its own output.dir
  -c, --cfg job            Prints the settings as a job file, and runs nothing
  -p, --package SECTION    Makes --cfg print one section
  -cd, --config-dir DIR    Looks in DIR for jobs and config groups of your own
  -cn, --config-name NAME  Takes DIR/NAME.yaml as the job file
  --version                Prints the release
  ~key                     Returns a key or a section to its default, or drops one of your groups
  +key=value               Adds one of your groups, a mapping's entry, or a variable for ${key}"""
_EXIT = "Exit status: 0 complete; 2 bad settings or input; 75 incomplete, so run it again."


def help_text() -> str:
    keys = {_with_default(key): key.meaning for key in documented_keys()}
    commands = _table("Commands", command_meanings())
    return "\n\n".join([_USAGE, commands, _table("Keys, with their defaults", keys), _EXIT])


def _with_default(key: Key) -> str:
    if key.default in (None, [], {}):
        return key.name
    return f"{key.name}={key.default if isinstance(key.default, str) else json.dumps(key.default)}"


def _table(title: str, meanings: Mapping[str, str]) -> str:
    column = max(map(len, meanings)) + 4
    lines = [f"{title}:"]
    for name, meaning in meanings.items():
        plain = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", meaning).replace("`", "")
        first = f"  {name}".ljust(column)
        lines += textwrap.wrap(plain, _WIDTH, initial_indent=first, subsequent_indent=" " * column)
    return "\n".join(lines)
