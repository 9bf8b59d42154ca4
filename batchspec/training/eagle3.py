"""A trainable EAGLE-3 head, unrolled over its own outputs as it is when drafting."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from batchspec.drafters.heads.eagle import default_aux_layers
from batchspec.models.decoder import Decoder
from batchspec.training import induction
from batchspec.training.attention import chain_attention
from batchspec.training.student import Layer, Student, inverse_size
from batchspec.training.teacher import TeacherBatch

# With a sliding window, a head drafts at any position as it did in training, and at one cost.
WINDOW = 2048


class Eagle3Student(Student):
    def __init__(self, target: Decoder, ids: Tensor) -> None:
        super().__init__(target, ids)
        spec, self.window = target.spec, WINDOW
        self.aux_layers = tuple(
            min(max(layer, 1), spec.layers) for layer in default_aux_layers(spec)
        )
        self.fc = nn.Linear(len(self.aux_layers) * spec.hidden, spec.hidden, bias=False)
        # The layers share one residual stream, so the draft state starts as their mean.
        mean = torch.eye(spec.hidden).repeat(1, len(self.aux_layers)) / len(self.aux_layers)
        self.fc.weight.data.copy_(mean)
        self.layer = Layer(target, inputs=2 * spec.hidden, rope=induction.ROPE)
        self.hidden_norm = nn.RMSNorm(spec.hidden, target.norm.eps)
        self._embedding = target.embedding
        self._aux_scale = torch.ones(())  # folded into `fc` when saved

    def calibrate(self, batches: Iterator[TeacherBatch]) -> None:
        first = next(batches)
        layers = first.aux_states.chunk(len(self.aux_layers), 2)
        self._aux_scale = torch.cat([*map(inverse_size, layers)])
        examples = map(self._successive_states, chain([first], batches))
        induction.start_induction_heads(self.layer, examples)

    def lr_multiplier(self, matrix: str) -> float:
        """The matrices that make up the induction heads change slowest, so that those survive.

        A head that starts by copying also ends better if the rest learns at a lower rate.
        """
        return 0.2 if matrix.endswith(("fc.weight", "q_proj.weight", "k_proj.weight")) else 0.6

    def steps(self, teacher: TeacherBatch) -> Iterator[Tensor]:
        layer, tokens, positions = self.layer, teacher.tokens, teacher.positions
        draft_states, x = self._text_inputs(teacher)
        text = layer.keys_and_values(x, positions)
        attend = chain_attention(teacher, text, self.window)
        draft_states = draft_states.take_along_dim(teacher.roots[:, :, None], 1)
        drafts: list[Tensor] = []
        for step in range(teacher.steps):
            read = teacher.at(teacher.places, step)
            x = self._joined(tokens.gather(1, read), draft_states)
            at = positions.gather(1, read) - 1
            if step:  # A root's KV is part of the text's.
                drafts.append(layer.keys_and_values(x, at))
            mixed = attend(layer.queries(x, at), drafts)
            draft_states = layer.with_mlp(draft_states + layer.self_attn["o_proj"](mixed))
            yield self.lm_head(self.norm(draft_states))

    def checkpoint(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """It has SpecForge's layout. SGLang and vLLM each have their own key for aux layers."""
        config, tensors = self._common(self.layer)
        key = "eagle_aux_hidden_state_layer_ids"
        config |= {
            "architectures": ["LlamaForCausalLMEagle3"],
            "layer_types": ["sliding_attention"],
            "sliding_window": self.window,
            key: list(self.aux_layers),
            "eagle_config": {
                key: [layer - 1 for layer in self.aux_layers],
                "use_aux_hidden_state": True,
            },
        }
        return config, tensors | {
            "fc.weight": self.fc.weight * self._aux_scale,
            "midlayer.hidden_norm.weight": self.hidden_norm.weight,
            "norm.weight": self.norm.weight,
            **self.layer.state_dict(prefix="midlayer."),
        }

    def _text_inputs(self, teacher: TeacherBatch) -> tuple[Tensor, Tensor]:
        """Returns the draft states and the layer's inputs, for each of the batch's tokens."""
        draft_states = self.fc(teacher.aux_states * self._aux_scale).float()
        return draft_states, self._joined(teacher.tokens.roll(-1, 1), draft_states)

    def _successive_states(self, teacher: TeacherBatch) -> tuple[Tensor, Tensor]:
        """Returns the layer's input at each anchor's root, and the next normalised draft state."""
        x, labelled = self._text_inputs(teacher)[1], teacher.at(teacher.labelled, 0)
        inputs, following = (x.take_along_dim(teacher.roots[:, :, None] + i, 1) for i in (0, 1))
        return inputs[labelled], following[labelled].chunk(2, 1)[1]

    def _joined(self, tokens: Tensor, draft_states: Tensor) -> Tensor:
        embedded = self.layer.input_layernorm(self._embedding[tokens].float())
        return torch.cat([embedded, self.hidden_norm(draft_states)], 2)
