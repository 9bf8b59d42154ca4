"""A head that is not exactly what its config and the target imply is refused, by name."""

import json
import pathlib

import pytest
import torch
from safetensors.torch import load_file, save_file

from batchspec import BatchspecError, Engine, Sampling
from batchspec.core.options import DrafterOptions
from batchspec.drafters.load import prepare_drafter
from batchspec.models.config import spec_of
from harness import decoder_of
from reference_heads import LAYOUTS
from tiny_models import make_model, save_model


@pytest.fixture(scope="module")
def target():
    return make_model(num_hidden_layers=8)


class Saved:
    def __init__(self, folder, layout, target):
        self.folder, self.kind = folder, LAYOUTS[layout](folder, target).kind
        self._spec = spec_of(target.config, "the-target")
        pickled = folder / "pytorch_model.bin"
        stored = (
            torch.load(pickled) if pickled.exists() else load_file(folder / "model.safetensors")
        )
        self.tensors = {name: tensor.clone() for name, tensor in stored.items()}
        self.config = json.loads((folder / "config.json").read_text())

    def prepare(self, tensors=None, config=(), spec=None, **options):
        save_file(tensors or self.tensors, self.folder / "model.safetensors")
        (self.folder / "config.json").write_text(json.dumps(self.config | dict(config)))
        options = DrafterOptions(**{"kind": self.kind, "name": self.folder} | options)
        return prepare_drafter(options, spec or self._spec, None)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_missing_extra_or_misshapen_tensor_is_named(tmp_path, target, layout):
    head = Saved(tmp_path, layout, target)
    borrowed = set() if head.kind == "glide" else {"embed_tokens.weight", "lm_head.weight"}
    for name, tensor in head.tensors.items():
        with pytest.raises(BatchspecError, match=f"{name} .* shape"):
            head.prepare(head.tensors | {name: torch.cat([tensor, tensor[:1]])})
        if name not in borrowed:
            with pytest.raises(BatchspecError, match=f"lacks .*{name}"):
                head.prepare({key: value for key, value in head.tensors.items() if key != name})
    with pytest.raises(BatchspecError, match=r"does not explain: extra\.weight"):
        head.prepare(head.tensors | {"extra.weight": torch.zeros(1)})


@pytest.mark.parametrize(
    ("layout", "other", "cause"),
    [
        ("eagle1-qwen2", {"hidden_size": 32}, "hidden_size is 64"),
        ("eagle3-speculators", {"hidden_size": 32}, "target_hidden_size is 64"),
        ("eagle3-safeailab", {"vocab_size": 300}, "vocab_size is 259"),
        ("eagle3-specforge", {"num_hidden_layers": 4}, "has 4 layers"),
        ("glide", {"head_dim": 32}, "large_hidden_size is 64"),
        ("glide", {"head_dim": 8, "num_attention_heads": 8}, "large_num_attention_heads is 4"),
        ("dflash-zlab", {"num_hidden_layers": 9}, "num_target_layers is 8"),
        ("dspark-deepspec", {"hidden_size": 32}, "hidden_size is 64"),
    ],
)
def test_a_head_for_another_target_is_refused(tmp_path, target, layout, other, cause):
    spec = spec_of(make_model(**{"num_hidden_layers": 8} | other).config, "other")
    with pytest.raises(BatchspecError, match=f"a head for another target.*{cause}"):
        Saved(tmp_path, layout, target).prepare(spec=spec)


@pytest.mark.parametrize(
    ("layout", "config", "cause"),
    [
        ("eagle31", {"hidden_size": None}, "lacks hidden_size"),
        ("eagle31", {"num_attention_heads": "6"}, "num_attention_heads='6' is not of type int"),
        ("eagle31", {"num_key_value_heads": 0}, "num_key_value_heads=0"),
        ("eagle31", {"rope_scaling": {"type": "dynamic"}}, "rope_type='dynamic'"),
        ("eagle31", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("eagle31", {"model_type": "gemma3"}, "model_type='gemma3'"),
        ("eagle31", {"speculators_model_type": "peagle"}, "speculators_model_type=peagle"),
        ("eagle31", {"batchspec": {"format_version": 2}}, "format version 2"),
        ("eagle3-specforge", {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]}, "layers twice"),
        ("eagle1-speculators", {"layernorms": True}, "layernorms=true"),
        ("dflash-zlab", {"architectures": ["DFlash2DraftModel"]}, "DFlash2DraftModel"),
        ("dflash-zlab", {"use_swa": True}, "use_swa=True"),
        ("dflash-zlab", {"input_embedding_scale": 2.0}, "input_embedding_scale=2.0"),
        ("dspark-deepspec", {"markov_head_type": "gated"}, "markov_head_type=gated"),
        ("dspark-deepspec", {"mask_token_id": 259}, "mask_token_id=259"),
    ],
)
def test_a_setting_that_cannot_be_run_is_named(tmp_path, target, layout, config, cause):
    with pytest.raises(BatchspecError, match=cause):
        Saved(tmp_path, layout, target).prepare(config=config)


def test_token_ids_in_place_of_offsets_are_refused(tmp_path, target):
    head = Saved(tmp_path, "eagle31", target)
    with pytest.raises(BatchspecError, match="offsets in d2t"):
        head.prepare(head.tensors | {"d2t": head.tensors["t2d"].nonzero()[:, 0]})


def test_a_block_longer_than_the_trained_one_is_refused(tmp_path, target):
    with pytest.raises(BatchspecError, match="trained for 5 drafts"):
        Saved(tmp_path, "dflash-zlab", target).prepare(tokens=6)


@pytest.mark.parametrize(
    ("layout", "kind"),
    [
        ("eagle31", "glide"),
        ("glide", "dflash"),
        ("dflash-zlab", "eagle"),
        ("dflash-zlab", "model"),
        ("eagle31", "model"),
    ],
)
def test_the_wrong_drafter_points_to_the_right_one(tmp_path, target, layout, kind):
    head = Saved(tmp_path, layout, target)
    with pytest.raises(BatchspecError, match=f"use drafter={head.kind}"):
        head.prepare(kind=kind)


def test_a_model_without_cross_attention_is_no_glide_head(tiny):
    with pytest.raises(BatchspecError, match=r"no cross-attention.*use drafter=model"):
        Engine(tiny, drafter="glide", draft_model=tiny)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_copy_of_another_targets_embedding_draws_a_warning(tmp_path, target, caplog, seed):
    other = decoder_of(make_model(num_hidden_layers=8, seed=seed))
    Saved(tmp_path, "eagle3-deepspec", target).prepare()(other)
    assert ("probably a head for another target" in caplog.text) == bool(seed)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


def test_a_pickle_is_read_for_its_tensors_alone(tmp_path, tiny):
    (tmp_path / "config.json").write_text("{}")
    torch.save({"fc.weight": Touches(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(BatchspecError, match="holds more than tensors"):
        Engine(tiny, drafter="eagle", draft_model=tmp_path)
    assert not (tmp_path / "ran").exists()
    (tmp_path / "pytorch_model.bin").write_bytes(b"PK\x03\x04 cut short")
    with pytest.raises(BatchspecError, match=r"cannot read the weights in .*pytorch_model\.bin"):
        Engine(tiny, drafter="eagle", draft_model=tmp_path)


def test_heads_swap_in_and_out_of_an_engine(tmp_path, target):
    folder = save_model(tmp_path / "target", num_hidden_layers=8)
    engine = Engine(folder, drafter="none", dtype="float32", max_requests=4, kv_cache_tokens=512)
    prompts, sampling = ["one " * 9, "one " * 10], Sampling(temperature=0.8, max_tokens=12)
    expected = [completion.token_ids for completion in engine.generate(prompts, sampling)]
    for layout, options in [
        ("eagle3-speculators", {"draft_top_k": 2, "draft_depth": 3, "draft_tokens": 6}),
        ("glide", {"draft_tokens": 2, "draft_suffix": True}),
        ("dflash-zlab", {"draft_tokens": 4}),
    ]:
        (tmp_path / layout).mkdir()
        kind = LAYOUTS[layout](tmp_path / layout, target).kind
        engine.enable_speculation(kind, draft_model=tmp_path / layout, **options)
        completions = engine.generate(prompts, sampling)
        assert [completion.token_ids for completion in completions] == expected
        assert engine.speculation == kind and all(c.num_draft_tokens for c in completions)
