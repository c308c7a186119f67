"""The runner's child: loads one graph, and answers its parent until the parent is gone."""

import os
import pickle
import signal
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[2])
    __import__("edgeproof")
    del sys.path[0]  # a site-packages there would give an emulated Python this machine's numpy

from edgeproof import machine
from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import backend_of
from edgeproof.errors import first_line
from edgeproof.graphs import Graph
from edgeproof.storage.arrays import Arrays

_LONGEST_BATCH_S = 0.05


def _listing(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir())


class Session:
    """Adds to either runtime what both report: time, memory and the files that appeared."""

    _model: Any = None

    def load(self, graph: Graph, options: RunOptions, log: Path) -> dict[str, Any]:
        if self._model:  # the parent gave the first graph's log as standard error
            with log.open("wb") as stream:
                for descriptor in (1, 2):
                    os.dup2(stream.fileno(), descriptor)
        self._folder, self._temp = graph.path.parent, Path(os.environ["TMPDIR"])
        before = {
            "memory_before_compile": machine.memory(),
            "files_next_to_model_before": _listing(self._folder),
            "tmpdir": self._temp.name,
            "tmpdir_before": _listing(self._temp),
        }
        self._model = backend_of(graph).load(graph, options, log)
        return {**before, **self._model.facts, "memory_after_compile": machine.memory()}

    def run(self, feed: Arrays) -> tuple[Arrays, float, float]:
        started = time.perf_counter()
        outputs, seconds = self._model.run(feed)
        return outputs, seconds, time.perf_counter() - started

    def run_some(
        self, feeds: list[tuple[Arrays, dict[str, str]]]
    ) -> list[tuple[Arrays, float, float]]:
        """The first, and those after it that are done soon. One that raises is left for later."""
        until, results = time.perf_counter() + _LONGEST_BATCH_S, [self.run(feeds[0][0])]
        with suppress(Exception):
            for feed, state in feeds[1:]:
                if time.perf_counter() > until:
                    break
                before = results[-1][0]
                results.append(self.run(feed | {name: before[out] for out, name in state.items()}))
        return results

    def end_profile(self) -> dict[str, Any]:
        return self._model.end_profile()

    def finish(self) -> dict[str, Any]:
        memory = machine.memory()
        self._model.close()
        return {
            "memory_end": memory,
            "files_next_to_model_after": _listing(self._folder),
            "tmpdir_after": _listing(self._temp),
        }


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    # Move the pipes away from the standard descriptors, which native code also uses.
    incoming, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    session = Session()
    while True:
        try:
            action, arguments = pickle.load(incoming)
        except (EOFError, pickle.UnpicklingError):  # the parent is gone
            os._exit(0)
        try:
            reply = True, getattr(session, action)(*arguments)
        except Exception as error:
            traceback.print_exc()
            reply = False, first_line(error)
        pickle.dump(reply, replies, protocol=5)
        replies.flush()


if __name__ == "__main__":
    main()
