"""Writes a peft folder, with whatever its base model has that the checkpoint which it names does not."""

import copy
import json
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from peft import PeftModel, get_peft_model, get_peft_model_state_dict
from peft.tuners.trainable_tokens import TrainableTokensLayer
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME, CONFIG_NAME, GENERATION_CONFIG_NAME

from ..hf.clone import rebuilt, structural_copy, without_weights
from ..hf.stored import BASE_CONFIG, BASE_FOLDER
from ..hf.structure import adapter_layers, is_value_model, model_name
from ..hf.unwrap import base_model
from ..hf.value_head import HEAD_FILE, head_settings
from ..layers.lora import LEAVE_THE_BASE_ALONE
from . import config as model_config
from .atomic import old_weights
from .compare import Comparison
from .gather import Whole
from .merge import outermost_adapters, plain_names
from .model_folder import ModelFolder
from .source import find

_PREFIX = "base_model.model."  # of the names in a peft file


def active_adapter(model: nn.Module) -> str:
    """Returns the name of the adapter that the model computes with. Raises unless there is just one."""
    known = getattr(base_model(model), "peft_config", {})
    active = sorted({name for layer in adapter_layers(model) for name in layer.active_adapters})
    if len(active) != 1 or active[0] not in known:
        raise ValueError(
            f"A peft folder holds one adapter and its config, but {active} are active and {list(known)} have a "
            "config; activate one with set_adapter, or pass merge=True."
        )
    return active[0]


def adapter_needs(root: Any) -> Callable[[str], bool]:
    """Tells which names to gather. It leaves out the frozen weights, and peft picks from the rest."""
    frozen = {
        f"{name}.{key}"
        for name, module in structural_copy(root).named_modules()
        for key, parameter in module._parameters.items()
        if parameter is not None and not parameter.requires_grad and key != "bias"
    }
    prefixes = tuple(prefix for prefix, _ in outermost_adapters(root))
    return lambda name: name not in frozen or _is_adapters(name, prefixes)


def _is_adapters(name: str, prefixes: tuple[str, ...]) -> bool:
    return name.startswith(prefixes) and name.split(".")[-2] not in ("base_layer", "original_module")


def _check_shared_tokens(base: Any) -> None:
    """Raises if trainable tokens reach a head that is no longer tied, where loading would not put them."""
    for layer in base.modules():
        if isinstance(layer, TrainableTokensLayer) and layer.tied_adapter:
            ours, theirs = (getattr(end.get_base_layer(), "weight", None) for end in (layer, layer.tied_adapter))
            if ours is not theirs:
                raise ValueError(
                    "trainable_token_indices also applies to the head, because the config ties it to the embedding, "
                    "but the head has a weight of its own; pass merge=True."
                )


class AdapterFolder:
    """The adapters of `root`, on their way to `folder`. `state` holds the tensors that `adapter_needs`.

    Call `compare`, then `take_base` if that returned False, then `write`.
    """

    def __init__(self, root: Any, state: dict[str, Whole], folder: Path) -> None:
        self._base, self._active, self._folder = base_model(root), active_adapter(root), folder
        self._configs = copy.deepcopy(self._base.peft_config)
        _check_nothing_is_lost(root, state, self._configs)
        _check_shared_tokens(self._base)
        plain, tensors = structural_copy(root), {name: item.tensor for name, item in state.items()}
        self._tensors = {name: _adapter_tensors(plain, tensors, name) for name in self._configs}
        self._model: ModelFolder | None = None
        self._base_config: Any = None  # if it is not the stored one
        self._difference = ""
        self._keeps_base_folder = False

    def compare(self, tensors: Iterator[Whole]) -> bool:
        """Looks for a checkpoint that holds `tensors`, the base model's, and returns whether there is one."""
        adapter = self._configs[self._active]
        names = [name for name in dict.fromkeys([adapter.base_model_name_or_path, self._base.name_or_path]) if name]
        sources = [source for name in names if (source := find(self._base, str(name), adapter.revision))]
        carried = {key.removeprefix(_PREFIX).replace(".base_layer", "") for key in self._tensors[self._active]}
        sources = [source for source in sources if source.files] or sources
        comparisons = [Comparison(self._base, source, adapter, carried) for source in sources]
        for item in tensors:
            for comparison in comparisons:
                comparison.see(item)
        self._difference = f"{names[0]!r} holds no such checkpoint" if names else "it was not loaded from a checkpoint"
        for comparison in comparisons:
            comparison.finish()
            path = Path(comparison.source.name).resolve()
            if comparison.difference:
                self._difference = f"against {comparison.source.name!r}, {comparison.difference}"
            elif path.name == BASE_FOLDER and path.parent != self._folder.resolve():
                self._difference = f"{str(path)!r} is part of another adapter's folder, and may be deleted with it"
            else:
                self._keeps_base_folder = path.name == BASE_FOLDER
                self._refer_to(comparison)
                return True
        if getattr(self._base, "is_quantized", False):
            raise ValueError(
                f"The adapter's quantized base model is in no checkpoint: {self._difference}. Pass merge=True."
            )
        return False

    def _refer_to(self, comparison: Comparison) -> None:
        """Makes the compared checkpoint the base, with the edits to its config, embedding and head."""
        source = comparison.source
        stored = model_config.for_saving(source.config)
        config = model_config.in_effect(self._base, stored)
        built = rebuilt(self._base, config)
        shapes = {name: tensor.shape for name, tensor in (built.state_dict() | comparison.ends).items()}
        model_config.check_builds(self._base, built, shapes)
        for name, adapter in self._configs.items():
            adapter.base_model_name_or_path = source.name
            if comparison.ends or name == self._active:
                names = plain_names(base_model(self._reloaded(name, config)))
                self._tensors[name] |= {_PREFIX + names[key]: tensor for key, tensor in comparison.ends.items()}
        if edits := model_config.edits(config, stored) + model_config.moved_positions(built, stored):
            self._base_config, text = config, stored.get_text_config()
            config.get_text_config().vocab_size = text.vocab_size  # loading resizes after it has read the weights
            if model_config.pads_outside(config.get_text_config()):  # it is one of the added tokens
                config.get_text_config().pad_token_id = text.pad_token_id
            for ours, theirs in zip(model_config.parts(config), model_config.parts(stored), strict=False):
                ours.dtype = theirs.dtype
                if hasattr(theirs, "tie_word_embeddings"):
                    ours.tie_word_embeddings = theirs.tie_word_embeddings
            if source.is_quantized:
                config.quantization_config = source.quantization
            warnings.warn(
                f"The base model's {[key for _, key in edits]} differ from {source.name!r}, so its config is saved as "
                f"{BASE_CONFIG}. Actor reads that file; other loaders need the same overrides.",
                stacklevel=5,
            )
        if not source.files:
            warnings.warn(
                f"The weights of {source.name!r} are not in the hub's cache, so the adapter's base model was not "
                "compared with them. If it has changed, pass merge=True.",
                stacklevel=5,
            )

    def take_base(self, state: dict[str, Whole]) -> None:
        """Makes a copy of the base model, whose tensors are `state`, part of the folder."""
        self._model = ModelFolder(self._base, state)
        for adapter in self._configs.values():
            adapter.base_model_name_or_path, adapter.revision = os.path.abspath(self._folder / BASE_FOLDER), None
            if hasattr(adapter, "init_lora_weights"):  # what these do to the base model is in the copy
                adapter.layer_replication = None
                if adapter.init_lora_weights not in LEAVE_THE_BASE_ALONE:
                    adapter.init_lora_weights = True
        self._reloaded(self._active, self._model.config)
        warnings.warn(
            f"The adapter's base model is saved with it, in {BASE_FOLDER}, because {self._difference}. To keep later "
            "saves small, save the base model to a folder of its own and load it from there before adding an adapter.",
            stacklevel=4,
        )

    def _reloaded(self, name: str, config: Any) -> Any:
        """Returns the model without weights that loading builds. For the active adapter, raises if it is another."""
        adapter = copy.deepcopy(self._configs[name])
        adapter.base_model_name_or_path, adapter.init_lora_weights = None, True
        built = rebuilt(self._base, config)
        with without_weights(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            built.name_or_path = None
            model = get_peft_model(built, adapter)
            needed = get_peft_model_state_dict(model, save_embedding_layers=False)
        ours = {key: tensor.shape for key, tensor in self._tensors[name].items()} | _scales(self._base, name)
        theirs = {key: tensor.shape for key, tensor in needed.items()} | _scales(built, "default")
        if name == self._active and ours != theirs:
            key = min(key for key in {*ours, *theirs} if ours.get(key) != theirs.get(key))
            raise ValueError(
                f"The adapter on {model_name(self._base)} is not the one that its config builds: {key} is "
                f"{ours.get(key, 'absent')}, and would be {theirs.get(key, 'absent')}. Pass merge=True."
            )
        return model

    def obsolete(self) -> list[str]:
        """Lists the files that an earlier save may have added, and that must not outlive it."""
        names = [os.path.join(name, file) for name in ("", *self._configs) for file in (BASE_CONFIG, HEAD_FILE)]
        names += [CONFIG_NAME] if is_value_model(self._base) else []  # OpenRLHF's, with an earlier mean and std
        if not self._keeps_base_folder:
            files = CONFIG_NAME, GENERATION_CONFIG_NAME, *old_weights(self._folder / BASE_FOLDER)
            names += [f"{BASE_FOLDER}/{file}" for file in files]
        return names

    def write(self, staging: Path) -> None:
        """Writes the active adapter at the top and, as peft does, each named one into a subfolder."""
        if self._model is not None:
            self._model.write(staging / BASE_FOLDER)
        kind = type(structural_copy(self._base))
        hint = {"base_model_class": kind.__name__, "parent_library": kind.__module__}  # for peft's AutoPeftModel
        places = {name: name for name in self._configs if not name == self._active == "default"}
        for place, name in {"": self._active, **places}.items():
            adapter, folder = self._configs[name], staging / place
            adapter.inference_mode = True
            adapter.save_pretrained(str(folder), auto_mapping_dict=hint if adapter.task_type is None else None)
            save_file(_unshared(self._tensors[name]), folder / ADAPTER_SAFE_WEIGHTS_NAME, {"format": "pt"})
            if self._base_config is not None:
                self._base_config.to_json_file(folder / BASE_CONFIG)
            if settings := head_settings(self._base):
                (folder / HEAD_FILE).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def _check_nothing_is_lost(root: Any, state: dict[str, Whole], configs: dict[str, Any]) -> None:
    prefixes = tuple(prefix for prefix, _ in outermost_adapters(root))
    keeps_biases = any(getattr(config, "bias", "none") != "none" for config in configs.values())
    for name, item in state.items():
        kept = _is_adapters(name, prefixes) or _is_adapters(item.name, prefixes)
        if item.source.requires_grad and not kept and not (keeps_biases and name.endswith("bias")):
            raise ValueError(f"{name} is trained but is no part of the adapter, and would be lost; pass merge=True.")


def _adapter_tensors(root: Any, state: dict[str, Tensor], name: str) -> dict[str, Tensor]:
    """Returns one adapter's tensors under the names of a peft file, also if it was injected without a `PeftModel`."""
    tensors = get_peft_model_state_dict(root, state, name, save_embedding_layers=False)
    prefix = "" if isinstance(root, PeftModel) else _PREFIX
    return {prefix + key: tensor for key, tensor in tensors.items()}


def _scales(base: Any, adapter: str) -> dict[str, Any]:
    """Returns each layer's factor on `adapter`, which can be set apart from the config."""
    scales = {f"{prefix}scaling": vars(layer).get("scaling") for prefix, layer in outermost_adapters(base)}
    return {key: scale[adapter] for key, scale in scales.items() if isinstance(scale, dict) and adapter in scale}


def _unshared(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copies each tensor whose memory an earlier one has, as safetensors requires."""
    first: dict[int, str] = {}
    return {
        name: (tensor if first.setdefault(tensor.data_ptr(), name) == name else tensor.clone()).contiguous()
        for name, tensor in tensors.items()
    }
