"""Makes transformers' weight conversions work on a model that ZeRO-3 partitions as it loads."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.core_model_loading import Transpose


class _TransposeToWholeShape(Transpose):
    """Transposes a tensor unless it has the shape that its parameter has when it is whole."""

    def convert(self, *args: Any, model: Any, **kwargs: Any) -> Any:
        def whole(name: str) -> Any:
            parameter = model.get_parameter(name)
            return SimpleNamespace(shape=getattr(parameter, "ds_shape", parameter.shape))

        return super().convert(*args, model=SimpleNamespace(get_parameter=whole), **kwargs)


@contextmanager
def whole_shapes(model: Any) -> Iterator[None]:
    """While this is open, the conversions for models like `model` compare with whole shapes.

    Qwen3-VL-MoE's experts are transposed if their shape is not the parameter's, which a partitioned one's never is.
    """
    parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    with ExitStack() as stack:
        for name in {name for part in parts for name in (type(part).__name__, part.config.model_type)}:
            original, steps = get_checkpoint_conversion_mapping(name), get_checkpoint_conversion_mapping(name)
            found = [step for step in steps or [] if any(map(_checks_shape, getattr(step, "operations", [])))]
            for step in found:
                step.operations[:] = [
                    _TransposeToWholeShape(op.dim0, op.dim1, True) if _checks_shape(op) else op
                    for op in step.operations
                ]
            if found:
                register_checkpoint_conversion_mapping(name, steps, overwrite=True)
                stack.callback(register_checkpoint_conversion_mapping, name, original, overwrite=True)
        yield


def _checks_shape(operation: Any) -> bool:
    return isinstance(operation, Transpose) and operation.check_dims
