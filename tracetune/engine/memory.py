"""Keys and values that outlive a pass."""

import torch
from jaxtyping import Float
from torch import Tensor

KeysValues = tuple[Float[Tensor, "kv_head row width"], Float[Tensor, "kv_head row width"]]


class Memory:
    """Supplies the keys and values of a prefix, and keeps the pass's trunk to be the next one."""

    def __init__(self, prefix: dict[int, KeysValues]) -> None:
        self.prefix = prefix
        self.trunk: dict[int, KeysValues] = {}

    def recall(self, layer: int, keys: Tensor, values: Tensor) -> KeysValues:
        """The keys and values of every row of the tree, given those of the pending rows."""
        if not self.prefix:
            return keys.contiguous(), values.contiguous()
        old_keys, old_values = self.prefix[layer]
        return torch.cat([old_keys, keys], 1), torch.cat([old_values, values], 1)

    def offer_trunk(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self.trunk[layer] = keys.detach(), values.detach()


class Pool(Memory):
    """Keeps every row, in space set aside once, for decoding."""

    def __init__(self, prefix: dict[int, KeysValues], capacity: int) -> None:
        super().__init__(prefix)
        self.capacity = capacity
        self._stores: dict[int, Float[Tensor, "2 kv_head row width"]] = {}
        self._filled: dict[int, int] = {}

    def recall(self, layer: int, keys: Tensor, values: Tensor) -> KeysValues:
        if layer not in self._stores:
            keys, values = super().recall(layer, keys, values)
            self._stores[layer] = keys.new_empty(2, len(keys), self.capacity, keys.shape[2])
        store, start = self._stores[layer], self._filled.get(layer, 0)
        stop = self._filled[layer] = start + keys.shape[1]
        store[0, :, start:stop], store[1, :, start:stop] = keys, values
        return store[0], store[1]
