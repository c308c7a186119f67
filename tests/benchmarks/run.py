"""Run each benchmark beside its peer, and print one table.

A benchmark is a module `bench_<name>.py` whose `run(folder)` yields `measure.Result`s.
"""

import argparse
import importlib
import sys
import tempfile
import traceback
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE.parents[1] / folder) for folder in ("lib", "scripts", "tests")]

from edgeproof.console import say  # noqa: E402


def main():
    known = sorted(path.stem.removeprefix("bench_") for path in HERE.glob("bench_*.py"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(known)} (default: all)")
    names = parser.parse_args().names or known
    if unknown := set(names) - set(known):
        parser.error(f"there is no benchmark {', '.join(unknown)}")

    results, broken = [], []
    for name in names:
        with tempfile.TemporaryDirectory(prefix="edgeproof-bench-") as folder:
            try:
                for result in importlib.import_module(f"bench_{name}").run(Path(folder)):
                    say(f"{name}: {result.check} ({result.ours:.4g} / {result.peer:.4g})")
                    results.append(result)
            except Exception:  # the others take too long to lose
                traceback.print_exc()
                broken.append(name)

    print("| Benchmark | Ours | Peer | Ratio | Target | Met |\n|---|---|---|---|---|---|")
    for result in results:
        check, unit = result.check, result.unit
        print(
            f"| {result.name} | {result.ours:.4g} {unit} | {result.peer:.4g} {unit} "
            f"| {check.observed:.3g}x | {check.comparison} {check.limit:g}x "
            f"| {'yes' if check.passed else 'NO'} |"
        )
    if broken:
        say(f"These did not finish: {', '.join(broken)}")
    return 0 if not broken and all(result.check.passed for result in results) else 1


if __name__ == "__main__":
    raise SystemExit(main())
