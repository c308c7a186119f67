"""What sentence-transformers does after the model: pooling, dense layers and normalization."""

from collections.abc import Callable
from typing import Any

from edgeproof.errors import StepError, require
from edgeproof.storage import strict_json
from edgeproof.storage.files import inside
from flows.models.hub import Source
from flows.models.tasks import pooling_modules

# In the order in which the library joins them, with their keys in its older configs.
_MODES = {
    "cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens", "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}  # fmt: skip
_REMEDY = "Export it by other means, and give the graph to `make check`."


def pooling(source: Source) -> tuple[Callable[[Any, Any], Any], Any]:
    """A function of the hidden states and the mask, and the module that follows it."""
    torch, modes, after = require("torch", "torch"), list[str](), []

    class Normalize(torch.nn.Module):  # type: ignore[name-defined]
        def forward(self, x: Any) -> Any:
            return torch.nn.functional.normalize(x, dim=-1)

    for module in pooling_modules(source):
        kind = str(module.get("type")).rpartition(".")[2]
        if kind == "Normalize":
            after.append(Normalize())
            continue
        folder = inside(source.folder, str(module.get("path")), source.folder / "modules.json")
        config = strict_json.read(folder / "config.json", "Copy the model's whole folder.")
        if kind == "Pooling":
            stated = config.get("pooling_mode") or [
                m for m, key in _MODES.items() if config.get(f"pooling_mode_{key}")
            ]
            modes = [stated] if isinstance(stated, str) else list(stated)
            if not modes or not set(modes) <= _MODES.keys():
                raise StepError(f"{folder}: the pooling {modes} is not known. {_REMEDY}")
        elif kind == "Dense" and (folder / "model.safetensors").is_file():
            weights = require("safetensors.torch", "torch").load_file(folder / "model.safetensors")
            linear = torch.nn.Linear(
                *weights["linear.weight"].shape[::-1], "linear.bias" in weights
            )
            linear.load_state_dict({key.removeprefix("linear."): x for key, x in weights.items()})
            activation = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
            after += [linear, getattr(torch.nn, activation)()]
        else:
            raise StepError(
                f"{source.name} ends in a {kind} that is not known, or is pickled. {_REMEDY}"
            )

    def pool(hidden: Any, mask: Any) -> Any:
        return torch.cat(
            [_pooled(torch, mode, hidden, mask[..., None].to(hidden.dtype)) for mode in modes], -1
        )

    return pool, torch.nn.Sequential(*after).requires_grad_(False)


def _pooled(torch: Any, mode: str, hidden: Any, mask: Any) -> Any:
    if mode == "max":
        return hidden.masked_fill(mask == 0, -1e9).amax(1)
    if mode in ("cls", "lasttoken", "weightedmean"):  # by each token's place among the real ones
        places = mask.cumsum(1) * mask
        chosen = {"cls": places == 1, "lasttoken": places == places.amax(1, keepdim=True)}
        mask = (
            chosen[mode].to(hidden.dtype)
            if mode in chosen
            else torch.ones_like(mask).cumsum(1) * mask
        )
    count = mask.sum(1).clamp(min=1e-4)
    return (hidden * mask).sum(1) / (count.sqrt() if mode == "mean_sqrt_len_tokens" else count)
