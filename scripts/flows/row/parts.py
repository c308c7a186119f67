"""The reports that users' tools read: one part for each load of the graph, and the merged keys.

Parts are views of the store and are never read back, so a lost or empty one blocks nothing.
"""

import statistics
from typing import Any

from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from edgeproof.storage.files import relative
from edgeproof.storage.store import Store
from flows.row.subject import Subject

WHAT = "a prefill graph on LiteRT's CompiledModel, CPU (XNNPACK), against PyTorch"
_AS_RECORDED = (
    "inputs", "outputs", "logger", "started_at", "finished_at", "seconds_wall",
    "stopped_at_deadline", "memory_before_compile", "memory_after_compile", "memory_end",
    "files_next_to_model_before", "files_next_to_model_after", "tmpdir", "tmpdir_before",
    "tmpdir_after", "runtime_log_lines", "worker",
)  # fmt: skip
_Result = dict[str, Any]


def stem(length: int | str) -> str:
    return f"cpu_check_L{length}"


def _about(step: Step, subject: Subject, store: Store) -> dict[str, Any]:
    caches = [session.get("weight_cache", "") for session in store.sessions().values()]
    header = store.header()
    threads = header["options"]["threads"]
    return {
        "what": WHAT,
        "tflite": relative(subject.graph.path, step.root),
        "tflite_bytes": step.input(subject.graph.path).bytes,
        "reference": relative(subject.records.folder.listing, step.root),
        "L": subject.shape.length,
        "precision": subject.precision,
        "revision": subject.source.revision,
        "threads": threads,
        "ai_edge_litert": header["identity"]["version"],
        "cpu_options": {
            "num_threads": threads,
            "xnnpack_weight_cache_path": max(caches, default=""),
        },
        "hidden_dir": relative(store.outputs_folder, step.root),
        "runs_total": len(subject.records.fitting),
        "runs_skipped_longer_than_L": subject.records.skipped,
    }


def _part(number: int, session: dict[str, Any], results: list[_Result]) -> dict[str, Any]:
    evidence = session.get("placement", {})
    times = [result["ms_run"] for result in results if not result["packed"]]
    before = session.get("files_next_to_model_before", [])
    known = evidence.get("replacing") or not evidence.get("xnnpack_created", True)
    return {
        "status": "FAIL" if session.get("error") else "OK",
        **({"error": session["error"]} if session.get("error") else {}),
        "part": number,
        **{key: session.get(key) for key in _AS_RECORDED},
        "compile_seconds": session.get("load_seconds"),
        "is_fully_accelerated": evidence.get("is_fully_accelerated"),
        "delegation": {
            "counts": "known" if known else "unknown",
            **{key: evidence.get(key, []) for key in ("replacing", "partitioned")},
        },
        "runtime_log": f"logs/{session['log']}",
        "runtime_log_key_lines": evidence.get("key_lines", []),
        "new_files_next_to_model": sorted(
            set(session.get("files_next_to_model_after", [])) - set(before)
        ),
        "runs_this_part": len(results),
        "ms_run_this_part": {
            name: measure(times) if times else None
            for name, measure in (("median", statistics.median), ("min", min), ("max", max))
        },
        "rows": results,
    }


def write_parts(
    step: Step, subject: Subject, store: Store, results: list[_Result]
) -> list[_Result]:
    name, about, parts = stem(subject.shape.length), _about(step, subject, store), []
    folder = step.root / "results" / store.header()["options"].get("emulate", "")
    for number, session in store.sessions().items():
        own = [result for result in results if result["part"] == number]
        part = step.measured({**about, **_part(number, session, own)})
        # A part never says pass: gates over all records are still to come, or are judged again.
        block = {
            **step.block(folder),
            "step": "check_row_part",
            "verdict": "error" if part["status"] == "FAIL" else "incomplete",
            "message": part.get("error")
            or f"the verdict is in {name}.json once all records are done",
            "rows": {"expected": about["runs_total"], "done": len(own), "skipped": []},
            "checks": [],
            "controls": [],
        }
        strict_json.write(folder / f"{name}_part{number}.json", {**part, "edgeproof": block})
        parts.append(part)
    return parts


def merged_fields(
    step: Step, subject: Subject, store: Store, parts: list[_Result], results: list[_Result]
) -> dict[str, Any]:
    def largest(key: str) -> float | None:
        return max((result[key] for result in results if result.get(key) is not None), default=None)

    listed = "compile_seconds", "delegation", "is_fully_accelerated", "memory_after_compile"
    differences = "hidden_max_abs_vs_reference", "hidden_max_abs_vs_torch_check"
    return {
        **_about(step, subject, store),
        "parts": len(parts),
        "runs": len(results),
        "all_finite": bool(results) and not any(result["nonfinite_real"] for result in results),
        **{key: largest(key) for key in differences},
        **{key: [part[key] for part in parts] for key in listed},
        "new_files_next_to_model": sorted(
            {name for part in parts for name in part["new_files_next_to_model"]}
        ),
        "rows": results,
    }
