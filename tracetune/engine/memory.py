"""Keys and values that outlive a pass."""

import torch
from jaxtyping import Float
from torch import Tensor

type KeysValues = tuple[Float[Tensor, "kv_head row width"], Float[Tensor, "kv_head row width"]]


class Memory:
    """Supplies the keys and values of a prefix, and keeps the pass's trunk to be the next one."""

    def __init__(self, prefix: dict[int, KeysValues]) -> None:
        self.prefix = prefix
        self.trunk: dict[int, KeysValues] = {}

    def recall(self, layer: int, keys: Tensor, values: Tensor, twins: Tensor) -> KeysValues:
        """The keys and values of every row of the tree, given those of the live pending rows."""
        if not self.prefix:
            return keys.contiguous(), values.contiguous()
        old_keys, old_values = self.prefix[layer]
        return torch.cat([old_keys, keys], 1), torch.cat([old_values, values], 1)

    def select_trunk(self, layer: int, keys: Tensor, values: Tensor, rows: list[int]) -> KeysValues:
        index = torch.tensor(rows, dtype=torch.long, device=keys.device)
        self.trunk[layer] = keys.index_select(1, index), values.index_select(1, index)
        return self.trunk[layer]


class Pool(Memory):
    """Keeps every row, in space set aside once, for decoding."""

    def __init__(self, prefix: dict[int, KeysValues], capacity: int) -> None:
        super().__init__(prefix)
        self.capacity = capacity
        self._stores: dict[int, Float[Tensor, "2 kv_head row width"]] = {}
        self._filled: dict[int, int] = {}
        self._trunk_rows: dict[int, list[int]] = {}

    def recall(self, layer: int, keys: Tensor, values: Tensor, twins: Tensor) -> KeysValues:
        # Later tokens attend to a variant in the blocks before it starts, too.
        if len(missing := twins[keys.shape[1] :].to(keys.device)):
            keys, values = (torch.cat([x, x.index_select(1, missing)], 1) for x in (keys, values))
        if layer not in self._stores:
            keys, values = super().recall(layer, keys, values, twins)
            self._stores[layer] = keys.new_empty(2, len(keys), self.capacity, keys.shape[2])
        store, start = self._stores[layer], self._filled.get(layer, 0)
        stop = self._filled[layer] = start + keys.shape[1]
        store[0, :, start:stop], store[1, :, start:stop] = keys, values
        return store[0], store[1]

    def select_trunk(self, layer: int, keys: Tensor, values: Tensor, rows: list[int]) -> KeysValues:
        """Its rows never change, so a step with the last step's trunk uses that again."""
        if rows != self._trunk_rows.get(layer):
            self._trunk_rows[layer] = rows
            super().select_trunk(layer, keys, values, rows)
        return self.trunk[layer]

    def select(self, layer: int, rows: Tensor) -> KeysValues:
        keys, values = self._stores[layer].index_select(2, rows.to(self._stores[layer].device))
        return keys, values
