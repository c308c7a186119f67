"""The three renderings of the same runs."""

import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from xml.etree import ElementTree

import jinja2
from markupsafe import Markup

from edgeproof.steps.gates import Check
from flows.page import evidence
from flows.page.run import Run, printable
from flows.page.shipping import Shipment
from flows.page.table import WORDS, Cell, Table

_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|~&!#$@:]|(?<=www)\.")


def _figure(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return "not measured" if value is None else str(value)


def _margin(check: Check) -> str:
    return "" if check.comparison == "==" or math.isnan(check.margin) else f"{check.margin:+.4g}"


def html(runs: Sequence[Run], table: Table, shipments: Sequence[Shipment]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        figure=_figure,
        margin=_margin,
        charts=evidence.charts,
        facts=evidence.facts,
        variant_table=evidence.variant_table,
    )
    return templates.get_template("page.html").render(
        runs=runs,
        table=table,
        shipments=shipments,
        words=WORDS,
        anchors={run.name: f"run-{number}" for number, run in enumerate(runs)},
        made=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
    )


def junit(runs: Sequence[Run]) -> str:
    """CI shows a skipped test as harmless, so a stale or incomplete run is an error here."""
    # An export or a bundling that went well is no test. A check that was refused must not pass CI.
    runs = [run for run in runs if run.counts or (run.was_refused and not run.superseded)]
    suite = ElementTree.Element("testsuite", name="edgeproof", tests=str(len(runs)))
    for run in runs:
        subject = printable(f"{run.model} {run.precision} {run.host}")
        name = printable(f"{run.label} ({run.name})")
        case = ElementTree.SubElement(suite, "testcase", classname=subject, name=name)
        if run.state == "pass":
            continue
        kind = "failure" if run.state in ("fail", "located") else "error"
        message = printable(f"{WORDS[run.state]}: {run.message}")
        outcome = ElementTree.SubElement(case, kind, message=message)
        outcome.text = "\n".join(printable(str(c)) for c in run.checks if not c.passed)
    for total, kind in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(total, str(len(suite.findall(f"testcase/{kind}"))))
    suites = ElementTree.Element("testsuites")
    suites.append(suite)
    ElementTree.indent(suites)
    return ElementTree.tostring(suites, "utf-8", xml_declaration=True).decode() + "\n"


def markdown(table: Table) -> str:
    def text(value: str) -> str:
        return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(printable(value).split()))

    def verdicts(cell: Cell) -> str:
        told = [
            f"{'pass' if run.state == 'pass' else f'**{WORDS[run.state]}**'} ({text(run.label)})"
            for run in cell.runs
        ]
        return "; ".join(told) or "not checked"

    lines = [["Model", "Precision", *map(text, table.hosts)], ["---"] * (2 + len(table.hosts))]
    lines += [[*map(text, subject), *map(verdicts, cells)] for subject, cells in table.rows.items()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
