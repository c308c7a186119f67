"""What stops a run, by name, and the same findings as a report's checks."""

from collections.abc import Sequence
from dataclasses import replace

from edgeproof.steps.gates import Check, Control
from flows.frontier.fixture import Fixture, blocks_for
from flows.frontier.selection import HASH_KEYS, evidence

KINDS = (
    "selection_count",
    "selection_hash",
    "token_gate",
    "selected_union",
    "retained_too_small",
    "kv_capacity",
    "invariant",
)
_SHOWN = 3


def of_selection(fixture: Fixture) -> list[str]:
    found, expected = evidence(fixture.requests), fixture.cell.evidence[fixture.role]
    place = f"{fixture.cell.name}_{fixture.role}"
    names = {
        "selected_count": f"selection_count_{place}",
        **{key: f"selection_hash_{place}_{key}" for key in HASH_KEYS},
    }
    return [name for key, name in names.items() if found[key] != expected[key]]


def of_role(
    fixtures: Sequence[Fixture], gate_failed: bool, processed: int, too_few_retained: bool
) -> list[str]:
    role = fixtures[0].role
    selected = {request.row_index for fixture in fixtures for request in fixture.requests}
    raised = {
        f"token_gate_{role}": gate_failed,
        f"selected_union_{role}": processed != len(selected),
        f"retained_too_small_{role}": too_few_retained,
        **{
            f"kv_capacity_{f.cell.name}_{role}": not f.holds(blocks_for(f.max_total_tokens))
            for f in fixtures
        },
    }
    return [
        *(flag for fixture in fixtures for flag in of_selection(fixture)),
        *(flag for flag, is_raised in raised.items() if is_raised),
    ]


def as_checks(flags: list[str]) -> list[Check]:
    checks = []
    for kind in KINDS:
        raised = [flag for flag in flags if flag.startswith(kind)]
        detail = ", ".join(raised[:_SHOWN]) + (", ..." if raised[_SHOWN:] else "")
        checks.append(Check(f"{kind}_flags", len(raised), "==", 0, detail))
    return checks


def control(fixture: Fixture) -> Control:
    """The same selection, with its last prompt one token longer."""
    last = fixture.requests[-1]
    changed = [*fixture.requests[:-1], replace(last, input_length=last.input_length + 1)]
    flags = of_selection(replace(fixture, requests=changed))
    return Control("changed_request", bool(flags), ", ".join(flags) or "no hash changed")
