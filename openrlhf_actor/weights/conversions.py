"""The renamings and conversions that a save undoes, to give a checkpoint its published form."""

import copy
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, Transpose


def undone_by_saving(writer: Any) -> list[Any]:
    """Returns the steps that loaded the model, or for a built one the defaults of its type, as transformers does.

    Qwen3-VL-MoE's experts are published transposed. transformers loads either form and saves the model's own, but vLLM
    loads only the published one, so that is restored.
    """
    steps = getattr(writer, "_weight_conversions", None)
    if steps is None:
        defaults = get_model_conversion_mapping(writer, add_legacy=False)
        steps = [step for step in defaults if not isinstance(step, PrefixChange)]
    return [_transposing_back(step) for step in steps]


def _transposing_back(step: Any) -> Any:
    if not any(map(_goes_by_shape, getattr(step, "operations", ()))):
        return step
    step = copy.copy(step)
    step.operations = [_TransposeUnlessSquare(op.dim0, op.dim1) if _goes_by_shape(op) else op for op in step.operations]
    return step


def _goes_by_shape(operation: Any) -> bool:
    return isinstance(operation, Transpose) and operation.check_dims


class _TransposeUnlessSquare(Transpose):
    """Loading tells the two forms apart by their shape, so it would not transpose a square one again."""

    def convert(
        self, input_dict: dict[str, Any], source_patterns: list[str], target_patterns: list[str], **_: Any
    ) -> dict[str, Tensor]:
        [tensor] = input_dict.values()
        tensor = tensor[0] if isinstance(tensor, list) else tensor
        if tensor.shape[self.dim0] != tensor.shape[self.dim1]:
            tensor = tensor.transpose(self.dim0, self.dim1).contiguous()
        return {self.get_target_pattern(input_dict, source_patterns, target_patterns): tensor}

    @property
    def reverse_op(self) -> "_TransposeUnlessSquare":
        return self
