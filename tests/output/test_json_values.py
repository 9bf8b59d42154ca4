from typing import Literal

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from batchspec.output.derived.json_values import arrow_type, json_array


class Step(BaseModel):
    cost: int | float
    then: "Step | None" = None


class Plan(BaseModel):
    grade: Literal["a", "b"]
    count: int | None
    steps: list[Step]
    either: int | str
    scores: dict[str, bool]
    pair: tuple[int, str]


def test_a_schema_from_pydantic_gives_types_that_parquet_keeps(tmp_path):
    dtype = arrow_type(Plan.model_json_schema())
    assert dtype == pa.struct(
        {
            "grade": pa.string(),
            "count": pa.int64(),
            "steps": pa.list_(pa.struct({"cost": pa.float64(), "then": pa.json_()})),
            "either": pa.json_(),
            "scores": pa.json_(),
            "pair": pa.list_(pa.json_()),
        }
    )
    steps = [{"cost": 1, "then": {"cost": 2}}]
    plan = Plan(grade="a", count=None, steps=steps, either="é", scores={}, pair=(1, "x"))
    value = plan.model_dump(mode="json", exclude_defaults=True)
    unfit = [value | {"count": 2**63}, value | {"count": True}, value | {"grade": "\ud800"}, [1]]
    column = json_array([value | {"other": 1}, None, *unfit], dtype)
    pq.write_table(pa.table({"plan": column}), tmp_path / "a.parquet")
    first, *others = pq.read_table(tmp_path / "a.parquet")["plan"].to_pylist()
    assert others == [None] * 5
    assert first == {
        "grade": "a",
        "count": None,
        "steps": [{"cost": 1.0, "then": '{"cost": 2}'}],
        "either": '"é"',
        "scores": "{}",
        "pair": ["1", '"x"'],
    }
