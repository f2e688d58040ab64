"""What `Actor.forward` returns beside the log-probabilities."""

from typing import Any, NoReturn

from torch import Tensor

_HOW = {
    "logits": "Logits are built only on request: pass return_logits=True.",
    "entropy": "Entropy is returned only on request: pass return_entropy=True.",
    "aux_loss": 'This model has no load-balancing loss: test `"aux_loss" in output` first.',
}


class ActorOutput(dict[str, Tensor]):
    """Holds any of `entropy`, `logits` and `aux_loss`, by key or by attribute."""

    def __missing__(self, key: str) -> NoReturn:
        raise KeyError(_HOW.get(key, key))

    def __getattr__(self, name: str) -> Tensor:
        if name not in self:
            raise AttributeError(_HOW.get(name, f"The output has no {name!r}; it holds {list(self)}."))
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value
