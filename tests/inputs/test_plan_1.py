"""A job reads its input as it was planned, although a new job reads these files differently.

In plan_1/, expected.json has the plans and the rows that release 0.1.0 gave for the other entries.
"""

import json
from pathlib import Path

import pytest

from batchspec.core.errors import BatchspecError
from batchspec.inputs.plan import PLAN_VERSION, InputPlan
from input_files import source_of, write

FOLDER = Path(__file__).with_name("plan_1")
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def resumed(name):
    plan = InputPlan.from_json(EXPECTED[name]["plan"])
    source = source_of(str(FOLDER / name))
    assert source.differences(plan, range(plan.rows)) == []
    return [
        row for chunk in source.read(plan, lambda a, b: True) for row in chunk.batch.to_pylist()
    ]


@pytest.mark.parametrize("name", sorted(EXPECTED.keys() - {"damaged.txt"}))
def test_an_old_plan_gives_its_own_rows(name):
    assert resumed(name) == EXPECTED[name]["rows"]


def test_text_whose_encoding_is_no_longer_found_is_refused():
    with pytest.raises(BatchspecError, match=r"input\.encoding"):
        resumed("damaged.txt")


def test_wide_text_must_still_give_the_planned_number_of_rows(tmp_path):
    source = source_of(write(tmp_path / "a.txt", "one\ntwo\nthree\n".encode("utf-16-le")))
    stored = source.plan().to_json()
    del stored["version"]
    stored["files"][0]["rows"] = 4
    with pytest.raises(BatchspecError, match="now reads as 3 rows"):
        next(source.read(InputPlan.from_json(stored), lambda start, stop: True))


def test_a_plan_from_a_later_release_is_refused():
    with pytest.raises(ValueError, match="upgrade"):
        InputPlan.from_json(EXPECTED["quotes.tsv"]["plan"] | {"version": PLAN_VERSION + 1})
