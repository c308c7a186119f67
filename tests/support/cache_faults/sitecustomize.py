"""On PYTHONPATH, this plants the fault that CACHE_FAULT names in the child's decode loop."""

import os
import sys
from pathlib import Path


def plant(fault):
    sys.path.insert(0, str(Path(sys.orig_argv[-1]).parents[2]))
    import numpy as np

    from edgeproof.backends.litert import stepper as litert_stepper
    from edgeproof.backends.onnx import stepper as onnx_stepper

    class Faulty:
        offset = used = 0

        def reset(self, *rows):
            self.offset = self.used = 0
            super().reset(*rows)

        def prefill(self, tokens, slot, chunk, scored):
            if fault == "stale" and self.used and not slot:
                self.offset = 4
                self.keep(4)
            if fault == "lost token" and slot:
                self.offset, slot = self.offset - 1, slot + 1
                tokens, scored = tokens[1:], scored[1:]
            offset = self.offset
            yield from super().prefill(tokens, slot + offset, chunk, scored)
            self.offset, self.used = offset, True

        def decode(self, token, slot):
            slot += self.offset + (fault == "position" and slot < 150)
            slot = min(slot, (self._layout.slots or 1 << 20) - 1)
            before = self.held()
            logits = (
                self.short_decode(token, slot) if fault == "mask" else super().decode(token, slot)
            )
            after = self.held()
            if fault in ("layer not carried", "nothing carried"):
                lost = range(len(after)) if fault == "nothing carried" else (2, 3)
                after = [self.stale(before[n], x) if n in lost else x for n, x in enumerate(after)]
            if fault == "swapped":
                after[2:4] = after[3].reshape(after[2].shape), after[2].reshape(after[3].shape)
            self.hold(after)
            return logits

    class LiteRT(Faulty, litert_stepper.LiteRTStepper):
        def keep(self, slots):
            pass

        def held(self):
            return list(map(self._values, self._layout.cache, self._cache))

        def hold(self, arrays):
            for buffer, values in zip(self._cache, arrays, strict=True):
                buffer.write(values.reshape(-1).view(np.uint8))

        def stale(self, before, after):
            return before

        def short_decode(self, token, slot):
            mask = self._others[self._signature][0]["mask"]
            write = mask.write
            mask.write = lambda _: write(
                np.where(np.arange(self._slots) < slot, 0, -1e4).astype("f4")
            )
            try:
                return litert_cache_stepper.decode(self, token, slot)
            finally:
                del mask.write

    class ONNX(Faulty, onnx_stepper.OnnxStepper):
        def keep(self, slots):
            self.hold([values[:, :, :slots] for values in self.held()])

        def _call(self, tokens, slot, real=None):
            self.keep(slot)
            return super()._call(tokens, slot, real)

        def held(self):
            return list(self._past.values())

        def hold(self, arrays):
            self._past = dict(zip(self._past, map(np.ascontiguousarray, arrays), strict=True))
            self._filled = arrays[0].shape[2]

        def stale(self, before, after):
            return np.pad(before, ((0, 0), (0, 0), (0, after.shape[2] - before.shape[2]), (0, 0)))

        def short_decode(self, token, slot):
            return self._call(np.array([[token]]), max(slot - 1, 0))[0, -1]

    litert_cache_stepper = litert_stepper.LiteRTStepper
    litert_stepper.LiteRTStepper, onnx_stepper.OnnxStepper = LiteRT, ONNX


if sys.orig_argv[-1].endswith("child.py") and os.environ.get("CACHE_FAULT"):
    plant(os.environ["CACHE_FAULT"])
