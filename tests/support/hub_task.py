"""hub_task.py NAME [REVISION]: the input side of one task. Prints the rows' ids, or its error."""

import json
import socket
import sys
import time
from pathlib import Path

from batchspec.core.errors import BatchspecError, Incomplete
from batchspec.inputs.plan import InputPlan
from input_files import source_of


def run(name, revision=None):
    source, manifest = source_of(dataset=name, revision=revision), Path("plan.json")
    if (earlier := Path("earlier.json")).exists():
        plan = source.extend(InputPlan.from_json(json.loads(earlier.read_text())))
        manifest.write_text(json.dumps(plan.to_json()))
    elif not manifest.exists():
        manifest.write_text(json.dumps(source.plan().to_json()))
    plan = InputPlan.from_json(json.loads(manifest.read_text()))
    assert source.differences(plan, range(10)) == []
    return [n for chunk in source.read(plan, lambda a, b: True) for n in chunk.batch["id"].tolist()]


def resolve_loopback_only(host, *arguments, resolve=socket.getaddrinfo, **options):
    if host != "127.0.0.1":
        sys.exit(f"the test would have reached {host}")  # no client catches SystemExit
    return resolve(host, *arguments, **options)


if __name__ == "__main__":
    socket.getaddrinfo = resolve_loopback_only
    time.sleep = lambda seconds: None
    try:
        result = run(*sys.argv[1:])
    except Incomplete as error:
        result = f"Incomplete: {error}"
    except BatchspecError as error:
        result = f"BatchspecError: {error}"
    print(json.dumps(result))
