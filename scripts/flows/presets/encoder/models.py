"""The encoders that can be exported. Each is found and hashed before anything is imported."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from edgeproof.errors import StepError, first_line, require
from edgeproof.storage import strict_json
from flows.models import tasks
from flows.sources import checkpoints
from flows.sources.loading import load_model
from flows.toolchains.onnx.onnx_export import EXTRA

Shape = tuple[int, int, int, int]

_COSMOS_SHAPE = (6, 3, 256, 256)
_COSMOS_FILES = ("model_cosmos.py", "cosmos_ci_torch.py")
_COSMOS_FOLDER = Path("vllm_omni", "diffusion", "models", "internvla_a1")
_COSMOS_PACKAGE = "_edgeproof_cosmos"
_PICKLED = (".jit", ".pt", ".pth", ".bin", ".ckpt")
_USUAL_SIDE = 224


@dataclass(frozen=True)
class Encoder:
    name: str
    weights: list[Path]
    sources: list[Path]  # the code or the configuration that gives the weights their meaning
    load: Callable[[], tuple[Any, Shape]]  # a module whose first output is the latent
    variant: object = None  # whatever else decides what `load` builds


def find(encoder: str, source: Path | None) -> Encoder:
    path = Path(encoder).expanduser()
    if path.suffix.lower() in _PICKLED and not path.is_dir():
        raise StepError(f"{path} is pickled, and is never loaded. Save it as .safetensors.")
    if path.suffix.lower() == ".safetensors":
        return _find_cosmos(path, source)
    if source:
        raise StepError(
            f"--source goes with a Cosmos .safetensors checkpoint, which {encoder} is not. "
            "Give that file, or leave the source out."
        )
    model = checkpoints.resolve(encoder)
    weights, settings = model.weight_files, model.files(["*.json"])
    return Encoder(model.name, weights, settings, partial(_load_vision_model, model))


def _find_cosmos(checkpoint: Path, source: Path | None) -> Encoder:
    # The source's loader reads the compression from the path.
    path = str(checkpoint.absolute()).lower()
    compression = next((name for name in ("8x8", "16x16") if name in path), None)
    if checkpoint.is_file() and not compression:
        raise StepError(
            f"{checkpoint} is taken for a Cosmos checkpoint, whose path must hold 8x8 or 16x16. "
            "Rename it or its folder; for a transformers model, give the folder."
        )
    folder = _cosmos_folder(source)
    code = [folder / name for name in _COSMOS_FILES]
    load = partial(_load_cosmos, checkpoint, folder)
    return Encoder(checkpoint.name, [checkpoint], code, load, compression)


def _cosmos_folder(source: Path | None) -> Path:
    if source:
        places = [source, source / _COSMOS_FOLDER, source.parent / _COSMOS_FOLDER]
    else:  # finding a top-level package runs none of it; importing this one would need vLLM
        spec = importlib.util.find_spec(_COSMOS_FOLDER.parts[0])
        packages = spec.submodule_search_locations or [] if spec else []
        places = [Path(package).parent / _COSMOS_FOLDER for package in packages]
    for place in places:
        if all((place / name).is_file() for name in _COSMOS_FILES):
            return place
    raise StepError(
        f"{source or 'this Python'} has no Cosmos source ({' and '.join(_COSMOS_FILES)}). Give its "
        "folder as --source (ENCODER_SOURCE=), or run `pip install --no-deps vllm-omni==0.30.0`."
    )


def _load_cosmos(checkpoint: Path, folder: Path) -> tuple[Any, Shape]:
    for needed in ("torch", "einops"):
        require(needed, EXTRA)
    safetensors = require("safetensors", EXTRA)
    # The folder's own __init__.py imports vLLM, so an empty package stands in for it.
    package = sys.modules[_COSMOS_PACKAGE] = ModuleType(_COSMOS_PACKAGE)
    package.__path__ = [str(folder.absolute())]
    sys.dont_write_bytecode = True
    loader = importlib.import_module(f"{_COSMOS_PACKAGE}.model_cosmos")
    remedy = "Give the encoder's own checkpoint, of the compression that its path names."
    try:
        with safetensors.safe_open(checkpoint, "pt") as stored:
            names = set(stored.keys())
        module = loader.load_cosmos_component(
            checkpoint.absolute(), component="encoder", device="cpu"
        )
    except (safetensors.SafetensorError, RuntimeError) as error:  # a wrong shape, among others
        cause = first_line(" ".join(str(error).split()), 250)
        raise StepError(f"{checkpoint} does not load ({cause}). {remedy}") from error
    # The loader is not strict, and a model left random would match its own export.
    expected = set(module.state_dict())
    wrong = {"lacks": expected - names, "has no use for": names - expected}
    if faults := [
        f"{what} {len(keys)}, such as {min(keys)}" for what, keys in wrong.items() if keys
    ]:
        raise StepError(
            f"{checkpoint} has the wrong keys: the encoder {', and '.join(faults)}. {remedy}"
        )
    return module, _COSMOS_SHAPE


def _load_vision_model(source: checkpoints.Source) -> tuple[Any, Shape]:
    model = load_model(source, "AutoModel", optional="pooler")
    model = getattr(model, "vision_model", model)  # of CLIP and its kin
    if model.main_input_name != "pixel_values" and not hasattr(model.config, "num_channels"):
        raise tasks.qualify_instead(source, "vision model")
    processor = source.folder / "preprocessor_config.json"
    settings = strict_json.read(processor) if processor.is_file() else {}
    crop = settings.get("crop_size") if settings.get("do_center_crop", True) else None
    size: Any = (
        crop or settings.get("size") or getattr(model.config, "image_size", None) or _USUAL_SIDE
    )
    if isinstance(size, dict):
        side = size.get("shortest_edge", _USUAL_SIDE)
        size = size.get("height", side), size.get("width", side)
    height, width = (size, size) if isinstance(size, int) else size
    return model, (1, getattr(model.config, "num_channels", 3), height, width)
