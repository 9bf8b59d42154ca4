import json
import pickle
import subprocess
import sys
from dataclasses import asdict, replace
from types import MappingProxyType

import numpy as np
import pytest

from batchspec import BatchspecError, Sampling
from batchspec.config import keys
from batchspec.core.options import EngineOptions


def test_the_schema_and_the_config_files_have_the_same_keys():
    outside_generation = {"command", "launcher.kind", "preview.rows", "train.minutes"}
    outside_generation |= {"estimate.minutes", "estimate.hours", "estimate.seed"}
    assert keys.KEY_TYPES.keys() == set(keys.known_keys()) - outside_generation


def test_a_number_is_stored_as_it_was_given():
    """A manifest pins these values as JSON, where 1 and 1.0 differ."""
    assert json.dumps(asdict(Sampling(temperature=1))["temperature"]) == "1"
    sampling = Sampling(top_p=np.float32(0.5), top_k=np.int64(3), seed=-(10**30))
    assert (type(sampling.top_p), type(sampling.top_k)) == (np.float32, np.int64)
    assert sampling.seed == -(10**30)


@pytest.mark.parametrize(
    ("name", "given", "stored"),
    [
        ("stop", "END", ("END",)),
        ("stop", ["a", "b"], ("a", "b")),
        ("stop", None, ()),
        ("stop_token_ids", 0, (0,)),
        ("stop_token_ids", [np.int32(7)], (7,)),
        ("logit_bias", MappingProxyType({"5": 1, np.int64(6): np.float32(2)}), {5: 1.0, 6: 2.0}),
        ("logit_bias", {}, None),
        ("choices", ["yes", "no"], ("yes", "no")),
    ],
)
def test_a_collection_has_one_stored_form(name, given, stored):
    sampling = Sampling(**{name: given})
    assert repr(getattr(sampling, name)) == repr(stored)
    assert len({sampling, replace(sampling), pickle.loads(pickle.dumps(sampling))}) == 1


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        (Sampling, {"max_tokens": True}, "max_tokens must be a whole number, at least 1, not True"),
        (Sampling, {"max_tokens": None}, "max_tokens must be a whole number, at least 1, not None"),
        (Sampling, {"seed": 2.0}, "sampling.seed must be a whole number, not 2.0"),
        (Sampling, {"min_p": "0.5"}, "sampling.min_p must be from 0 to 1, not '0.5'"),
        (Sampling, {"min_p": float("nan")}, "sampling.min_p must be from 0 to 1, not nan"),
        (Sampling, {"ignore_eos": 0}, "sampling.ignore_eos must be true or false, not 0"),
        (Sampling, {"choices": {"a"}}, "must be a list of non-empty strings, not {'a'}"),
        (Sampling, {"stop_token_ids": [1] * 513}, "stop_token_ids takes at most 512 items"),
        (Sampling, {"logit_bias": {1: 1, "2": "high"}}, "from -1e6 to 1e6, not '2' to 'high'"),
        (EngineOptions, {"device": "cuda:0\n"}, r"cpu, cuda or cuda:N, not 'cuda:0\n'"),
        (EngineOptions, {"max_requests": 0}, "auto or a whole number from 1 to 16384, not 0"),
    ],
)
def test_a_refusal_says_what_is_allowed_and_what_was_given(options, settings, message):
    with pytest.raises(BatchspecError) as refusal:
        options(**settings)
    assert str(refusal.value).endswith(message)


def test_importing_the_package_does_not_load_pydantic():
    code = "import sys, batchspec; batchspec.Sampling(); sys.exit('pydantic' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
