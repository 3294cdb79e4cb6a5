"""An MLP's neurons, as the rows of its output matrix. A mixture's experts follow one another."""

from copy import deepcopy
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from tracetune.errors import InputError
from tracetune.model.model import Model


class Neurons:
    def __init__(self, model: Model, layer: int) -> None:
        anatomy, block = model.anatomy, model.blocks[layer]
        self._mlp = _merged(deepcopy(block.get_submodule(anatomy.mlp)).float())
        self._norm = block.get_submodule(anatomy.mlp_norm) if anatomy.mlp_norm else lambda x: x
        dense = f"{anatomy.mlp_output}.weight".removeprefix(f"{anatomy.mlp}.")
        weights = dict(self._mlp.named_parameters())
        self._name = next((name for name in ("experts.down_proj", dense) if name in weights), "")
        if not self._name:
            raise InputError(f"Cannot find the neurons of MLP {layer} in a {anatomy.family} model.")
        owner = self._mlp.get_submodule(self._name.rpartition(".")[0])
        self._rows_first = isinstance(owner, Conv1D) or getattr(owner, "is_transposed", False)
        self._weight = weights[self._name] if self._rows_first else weights[self._name].mT
        self.vectors: Float[Tensor, "neuron width"] = self._weight.detach().flatten(0, -2)

    def directions(self) -> Float[Tensor, "neuron width"]:
        """What each writes to the stream, through any norm after the MLP, at unit length."""
        return torch.nn.functional.normalize(self._norm(self.vectors).float())

    def output(
        self, inputs: Float[Tensor, "row width"], factors: Float[Tensor, " neuron"]
    ) -> Float[Tensor, "row width"]:
        """What the MLP adds to the stream, with each neuron multiplied by its factor."""
        return self._norm(self._run(inputs, self.vectors * factors.to(self.vectors)[:, None]))

    def activations(
        self, inputs: Float[Tensor, "row width"], neurons: list[int]
    ) -> Float[Tensor, "row neuron"]:
        """Of at most `width` neurons, each sent to its own dimension. Routing weights count."""
        selector = torch.zeros_like(self.vectors)
        bias = self._run(inputs, selector)
        selector[neurons, range(len(neurons))] = 1
        return (self._run(inputs, selector) - bias)[:, : len(neurons)].float()

    def _run(self, inputs: Tensor, vectors: Tensor) -> Tensor:
        weight = vectors.reshape(self._weight.shape)
        changed = {self._name: (weight if self._rows_first else weight.mT).contiguous()}
        output = torch.func.functional_call(self._mlp, changed, inputs.to(vectors)[None])
        return (output[0] if isinstance(output, tuple) else output)[0]


def _merged(module: Any) -> Any:
    """With the updates of any adapter added to its weights."""
    while hasattr(module, "base_layer"):
        module.merge()
        module = module.base_layer
    for name, child in module.named_children():
        setattr(module, name, _merged(child))
    return module
