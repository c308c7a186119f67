#!/usr/bin/env python3
"""Bundle an output head, or any other graph, whose validation report passes.

The report must prove placement on the NPU, unless a flag names another target. Prints
{bundle, files} as JSON. This step's own report is OUTPUT_DIR's name with .bundling.json.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags
from edgeproof.backends.processors import CPU, NPU
from edgeproof.steps import files
from edgeproof.steps.step import Step
from flows.bundle.bundling import Request, make_bundle


def main() -> int:
    parser = flags.parser(__doc__)
    parser.add_argument("--graph", type=files.read, required=True)
    parser.add_argument("--validation-report", type=files.read, required=True)
    parser.add_argument(
        "--activations", type=files.read, help="or the reference; not for a decoder"
    )
    parser.add_argument("--output-dir", type=files.written, required=True)
    parser.add_argument("--checkpoint-revision", help="default: the one that the export recorded")
    parser.add_argument("--component", help="the bundle's name (default: from the report)")
    parser.add_argument("--provider", help="the report's target, if it is not vitisai")
    parser.add_argument("--cpu-if-no-npu", action="store_true", help="take a CPU report too")
    parser.add_argument(
        "--sign-key", type=files.written, help="an elliptic-curve private key, for OUTPUT_DIR.sig"
    )
    parser.add_argument("--app", type=files.read, help="a folder of files for an application")
    of_two = parser.add_argument_group("a model of two graphs")
    of_two.add_argument("--second-graph", type=files.read)
    of_two.add_argument("--second-report", type=files.read)
    of_two.add_argument("--whole-report", type=files.read, help="of check_whole.py")
    args = parser.parse()
    second = args.second_graph, args.second_report, args.whole_report
    if any(second) and not all(second):
        parser.error("--second-graph, --second-report and --whole-report go together")

    targets = [NPU, CPU] if args.cpu_if_no_npu else [NPU]
    request = Request(
        args.graph,
        args.validation_report,
        args.activations,
        args.output_dir,
        targets,
        args.checkpoint_revision,
        (args.component or "").strip(),
        args.sign_key,
        args.provider,
        args.app,
        second if all(second) else None,
    )
    folder = args.output_dir.resolve() if args.output_dir.name in ("", "..") else args.output_dir
    manifest = None
    with Step("bundle_head", folder.parent / f"{folder.name}.bundling.json", args.root) as step:
        step.title = "bundle"
        manifest = make_bundle(step, request)
    if manifest and step.verdict == "pass":
        step.print_json({"bundle": str(args.output_dir), "files": manifest.files})
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
