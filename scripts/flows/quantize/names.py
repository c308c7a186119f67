"""The names of the recipes, so that a mistyped one is refused before any work."""

from collections.abc import Collection

from edgeproof.errors import nearest, require
from flows.toolchains.litert import litert_export


def unknown_recipe(given: Collection[str], variant: str, runtime: str) -> str:
    """A sentence on the first that is none; or nothing."""
    known = _names(variant, runtime) if given else []
    if not (unknown := [name for name in given if name not in known]):
        return ""
    return (
        f"{unknown[0]!r} is no {variant} recipe for {runtime}.{nearest(unknown[0], known)} "
        f"Choose of {', '.join(known)}."
    )


def _names(variant: str, runtime: str) -> list[str]:
    if runtime != "onnx":
        return list(litert_export.RECIPES.get(variant, ()))
    require("onnx_ir", "onnx-tools")
    from flows.quantize.search import onnx_recipes
    from flows.toolchains.onnx.recipes.static import Static

    return list(onnx_recipes(variant, Static([], lambda case: {})))
