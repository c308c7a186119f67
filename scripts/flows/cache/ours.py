"""Which files of cache/ and logs/ we wrote. The user may keep files of their own in both."""

import re
from collections.abc import Iterator
from pathlib import Path

from edgeproof.kit import SCRIPTS

_HEX = "[0-9a-f]"
# By kind, each entry's path from cache/. A lab host's results lie one folder deeper.
KINDS = {
    "graphs": (
        r"graphs/[^/]+/(row_L\d+_\w+\.tflite|decode_(onnx|litert)_(fp32|int8|int4))",
        rf"(quantize|merged|proofs)/{_HEX}{{20}}",
        rf"fp16/{_HEX}{{32}}\.pb",
    ),
    "stored results": (rf"([^/]+/)?rows/{_HEX}{{20}}",),
    "converted structures": (rf"structures/{_HEX}{{8}}-{_HEX}{{32}}\.tflite",),
    "recorded records": (rf"records/{_HEX}{{20}}", rf"float64/{_HEX}{{32}}\.json"),
    "notes of finished steps": (rf"([^/]+/)?steps/\w+-{_HEX}{{32}}\.json",),
    "left by stopped steps": (rf"\.({_HEX}{{8}}-\d+-)?{_HEX}{{12}}\.partial(\..*)?",),
}
_OF_FIXTURES = (
    r"frontier/((low1|high1|sample_trace)\.jsonl|(source_)?windows\.json|pilot_manifest\.json"
    r"|prepared\.private\.json|(plan_pilot|prepare_fixtures)\.report\.json"
    r"|cache/(unpublished|(low1|high1)\.keys)"
    rf"|cache/steps/\w+-{_HEX}{{32}}\.json|logs/(plan_pilot|prepare_fixtures)(\.traceback)?\.log)"
)
_OF_THE_EMULATOR = r"emulator/(qemu|python3\.\d+|setup\.log)"
_OTHER_LOGS = (
    r"preflight|record_reference|merge_adapter|pairing|cost|encoder|decoder|check_decode_engine"
    rf"|cpu_check_L\d+_part\d+|probe_{_HEX}{{8}}_\w+"
)


def entries(folder: Path, *patterns: str) -> Iterator[Path]:
    """None behind a link: that folder may serve other projects too."""
    matches = re.compile("|".join(f"(?:{pattern})" for pattern in patterns)).fullmatch

    def below(parent: Path, depth: int) -> Iterator[Path]:
        for entry in sorted(parent.iterdir()):
            if matches(entry.relative_to(folder).as_posix()):
                yield entry
            elif depth and entry.is_dir() and not entry.is_symlink():
                yield from below(entry, depth - 1)

    return below(folder, 3) if folder.is_dir() else iter(())


def everything(root: Path) -> list[Path]:
    trimmed = (pattern for kind in KINDS.values() for pattern in kind)
    cache = entries(root / "cache", *trimmed, _OF_FIXTURES, _OF_THE_EMULATOR)
    steps = "|".join([*(script.stem for script in SCRIPTS.glob("*.py")), _OTHER_LOGS])
    hosts = [re.escape(p.name) for p in root.glob("results/*") if (root / "logs" / p.name).is_dir()]
    logs = (
        rf"(({'|'.join(['earlier', *hosts])})/){{0,2}}({steps})(_{_HEX}{{8}}_(\d+|nudged))?"
        rf"(\.traceback|\.runtime)?(\.{_HEX}+)?\.(log|profile\.json)"
    )
    return [*cache, *entries(root / "logs", logs)]
