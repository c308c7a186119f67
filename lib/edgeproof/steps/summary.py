"""What people are told of a step's gates: those that failed, or else the tightest margins."""

from collections.abc import Sequence

from edgeproof.steps.gates import Check, Control

_TIGHTEST = 3


def of_gates(checks: Sequence[Check], controls: Sequence[Control], reported: bool) -> list[str]:
    failed = [check for check in checks if not check.passed]
    held = sorted((check for check in checks if check.passed), key=lambda c: -c.closeness)
    tightest = [check for check in held if check.closeness > 0][: 0 if failed else _TIGHTEST]
    told = [f"FAIL  {check}" for check in failed] + [f"ok    {check}" for check in tightest]
    told += [f"FAIL  control accepted: {c.name}" for c in controls if not c.rejected]
    counts = f"{len(held)} of {len(checks)} gates held"
    if controls:
        rejected = sum(control.rejected for control in controls)
        counts += f", and {rejected} of {len(controls)} controls were rejected"
    return [*told, f"      {counts}; the report lists them"] if checks and reported else told
