"""Numbers of a restored graph that its file leaves open, and that the model's outputs decide."""

from dataclasses import dataclass, field

SETTING = "edgeproof:setting:"  # before the name of such an input, which has a default
SWITCHES = "edgeproof:switches"
_NO_BOUND = 3.4028234663852886e38  # the largest fp32, as JSON has no infinity
_RELU6 = 6.0
_USUAL_BOUNDS = (1.0, _RELU6)


@dataclass(frozen=True)
class Setting:
    """Whichever value it takes, the graph as it ships is a rounding of the restored one."""

    name: str
    start: float
    others: list[float] = field(default_factory=list)  # to try in its place
    interval: list[float] = field(default_factory=list)  # or else the ends of all that it may be

    def left_off(self) -> "Setting":
        """A bound that starts as none."""
        values = [self.start, *self.others]
        none = max(values, key=abs)
        return Setting(self.name, none, [value for value in values if value != none])


def is_a_bound(value: float) -> bool:
    return abs(value) < _NO_BOUND


def clamp_settings(tensor: str, step: float, low: float, high: float) -> tuple[Setting, Setting]:
    """A quantizer drops a ReLU or a Clip whose work a range can do. So the model may clamp this
    tensor anywhere at or beyond the ends of its range, but nowhere within."""
    lows, highs = [-bound for bound in _bounds(-low, step)], _bounds(high, step)
    if low == 0:
        lower = Setting(f"{SETTING}{tensor}:low", 0.0, [-_NO_BOUND])
    else:
        lower = Setting(f"{SETTING}{tensor}:low", -_NO_BOUND, [x for x in lows if x != -_RELU6])
    if low == 0 and abs(high - _RELU6) < step:
        return lower, Setting(f"{SETTING}{tensor}:high", _RELU6, [_NO_BOUND])
    return lower, Setting(f"{SETTING}{tensor}:high", _NO_BOUND, highs)


def _bounds(end: float, step: float) -> list[float]:
    """Where a model may clamp what a range cuts at `end`. A zero point shifts that by half a step.
    Bounds that the calibration never reached must be usual ones."""
    nearby = (round(end * parts) / parts for parts in (1, 4, 10, 20))
    at_the_end = next(([bound] for bound in nearby if abs(bound - end) < 0.6 * step), [])
    return [*at_the_end, *(bound for bound in _USUAL_BOUNDS if bound > end + 0.6 * step)]
