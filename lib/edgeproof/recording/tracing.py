"""What goes into and comes out of each PyTorch module, in a few numbers for each tensor.

A sketch is some projections of a tensor on random signs. The mean square of the difference of two
sketches estimates that of the tensors. The signs along an axis follow from its size alone, so a
sketch is the same in any layout. An ordered one also tells axes of one size apart.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import numpy as np

from edgeproof.errors import require

_PROJECTIONS = 12
_MASKS_FROM = 1e8  # converters differ in the value that they mask with
_MOST_TAPS = 20_000


@cache
def _signs(size: int, alike_before: int) -> np.ndarray:
    seed = [size, alike_before] if alike_before else size
    return np.random.RandomState(seed).choice([-1.0, 1.0], (size, _PROJECTIONS))


def without_masks(values: np.ndarray) -> np.ndarray:
    return np.where(np.abs(values) < _MASKS_FROM, values, 0).astype(np.float64)


def has_axes_of_one_size(shape: Sequence[int]) -> bool:
    sides = [size for size in shape if size > 1]
    return len(set(sides)) < len(sides)


def sketch(values: np.ndarray, ordered: bool = False) -> np.ndarray:
    sides = [size for size in values.shape if size > 1] or [1]
    *others, last = (_signs(n, ordered * sides[:axis].count(n)) for axis, n in enumerate(sides))
    found = values.reshape(sides) @ last
    for signs in reversed(others):
        found = (found * signs).sum(-2)
    return np.asarray(found)


def _tensors(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)
    elif require("torch", "torch").is_tensor(value):
        yield value


def _names(root: Any) -> dict[Any, str]:
    """As a transformers checkpoint names them, whatever wraps it."""
    names = {module: name for name, module in root.named_modules()}
    models = [module for module in names if hasattr(module, "base_model_prefix")]
    if getattr(root, "is_wrapper", False):
        for inner in [*root.parts, *reversed(models)]:
            names |= {module: name for name, module in inner.named_modules()}
    return {module: name or type(module).__name__ for module, name in names.items()}


class _Tracer:
    """Follows each tensor back to the taps that it was computed from."""

    def __init__(self, root: Any) -> None:
        self.taps: list[dict[str, Any]] = []
        self.names, self._running = _names(root), list[Any]()
        weak = require("torch.utils.weak", "torch").WeakIdKeyDictionary
        self._sources, self._tapped, self._busy = weak(), weak(), False

    def follow(self, function: Any, arguments: Any, keywords: Any) -> Any:
        result, name = function(*arguments, **keywords), getattr(function, "__name__", "")
        if self._busy or name.endswith("_like") or name.startswith("new_"):
            return result
        given = arguments[:1] if name == "to" or name.endswith("_as") else (arguments, keywords)
        sources = frozenset().union(*(self._sources.get(x, ()) for x in _tensors(given)))
        for tensor in _tensors(arguments[0] if name == "__setitem__" else result):
            self._sources[tensor] = sources
        return result

    def enter(self, module: Any, arguments: Any, keywords: Any) -> None:
        """What a module is given was computed by the one that calls it."""
        self._tap((arguments, keywords), [*self._running[-1:], module][0], module)
        self._running.append(module)

    def leave(self, module: Any, arguments: Any, result: Any) -> None:
        self._tap(result, self._running.pop(), None)

    def _tap(self, tensors: Any, maker: Any, taker: Any) -> None:
        self._busy = True
        for tensor in _tensors(tensors):
            is_new = self._tapped.get(tensor) != tensor._version and len(self.taps) < _MOST_TAPS
            if is_new and tensor.is_floating_point() and tensor.numel():
                values = without_masks(tensor.detach().float().cpu().numpy())
                tap = {
                    "module": self.names[maker],
                    "side": f"input of {self.names[taker]}" if taker is not None else "output",
                    "from": sorted(self._sources.get(tensor, ())),
                    "shape": list(values.shape),
                    "power": float(np.square(values).sum()),
                    "sketch": [float(f"{x:.9g}") for x in sketch(values)],
                }
                if has_axes_of_one_size(values.shape):
                    tap["ordered_sketch"] = [float(f"{x:.9g}") for x in sketch(values, True)]
                self._sources[tensor] = frozenset([len(self.taps)])
                self._tapped[tensor] = tensor._version
                self.taps.append(tap)
        self._busy = False


def trace(module: Any, call: Callable[[], object]) -> list[dict[str, Any]]:
    """The taps of one call, in the order of their making."""
    torch, tracer = require("torch", "torch"), _Tracer(module)

    class Following(torch.overrides.TorchFunctionMode):  # type: ignore[name-defined]
        def __torch_function__(
            self, function: Any, _: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return tracer.follow(function, args, kwargs or {})

    with ExitStack() as stack:
        for part in tracer.names:
            before = partial(part.register_forward_pre_hook, with_kwargs=True)
            stack.enter_context(before(tracer.enter))
            stack.enter_context(part.register_forward_hook(tracer.leave))
        with Following():
            call()
    return tracer.taps
