"""A trainable EAGLE-3 head, unrolled over its own outputs as it is when drafting."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from batchspec.drafters.heads.eagle import default_taps
from batchspec.models.decoder import Decoder
from batchspec.training.student import Layer, Student, inverse_size
from batchspec.training.teacher import TeacherBatch


class Eagle3Student(Student):
    def __init__(self, target: Decoder, ids: Tensor) -> None:
        super().__init__(target, ids)
        spec = target.spec
        self.taps = tuple(min(max(tap, 1), spec.layers) for tap in default_taps(spec))
        self.fc = nn.Linear(len(self.taps) * spec.hidden, spec.hidden, bias=False)
        self.layer = Layer(target, inputs=2 * spec.hidden)
        self.hidden_norm = nn.RMSNorm(spec.hidden, spec.eps)
        self._embedding = target.weights.embedding
        self._tap_scale = torch.ones(())  # folded into `fc` when saved

    def calibrate(self, teacher: TeacherBatch) -> None:
        self._tap_scale = torch.cat([*map(inverse_size, teacher.taps.chunk(len(self.taps), 2))])

    def steps(self, teacher: TeacherBatch) -> Iterator[Tensor]:
        layer, tokens = self.layer, teacher.tokens
        features = self.fc(teacher.taps * self._tap_scale).float()
        places = torch.arange(tokens.shape[1], device=tokens.device)
        kv = layer.keys_and_values(
            self._joined(tokens.roll(-1, 1), features), places.clamp(max=self.spec.context - 1)
        )

        roots = teacher.at(teacher.positions, 0) - 1  # the row that reads the anchor's token
        visible = places <= roots[:, :, None]
        own = torch.eye(roots.shape[1], dtype=torch.bool, device=roots.device)
        features = features.take_along_dim(roots[:, :, None], 1)
        for step in range(teacher.steps):
            read = teacher.at(teacher.positions, step)
            x = self._joined(tokens.gather(1, read), features)
            if step:  # after the real rows, an anchor sees its own drafts
                kv = torch.cat([kv, layer.keys_and_values(x, read - 1)], 1)
                visible = torch.cat([visible, own.expand(len(roots), -1, -1)], 2)
            features = layer.with_mlp(features + layer.attend(x, read - 1, kv, visible))
            yield self.lm_head(self.norm(features))

    def checkpoint(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """SpecForge's layout, which SGLang and vLLM read too, each from its own key for taps."""
        config, tensors = self._common(self.layer)
        key = "eagle_aux_hidden_state_layer_ids"
        config |= {
            "architectures": ["LlamaForCausalLMEagle3"],
            key: list(self.taps),
            "eagle_config": {key: [tap - 1 for tap in self.taps], "use_aux_hidden_state": True},
        }
        return config, tensors | {
            "fc.weight": self.fc.weight * self._tap_scale,
            "midlayer.hidden_norm.weight": self.hidden_norm.weight,
            "norm.weight": self.norm.weight,
            **self.layer.state_dict(prefix="midlayer."),
        }

    def _joined(self, tokens: Tensor, features: Tensor) -> Tensor:
        embedded = self.layer.input_layernorm(self._embedding[tokens].float())
        return torch.cat([embedded, self.hidden_norm(features)], 2)
