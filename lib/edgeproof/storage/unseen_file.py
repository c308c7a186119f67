"""The file beside a reference with the cases that its samples do not hold."""

from pathlib import Path

SIZE, STREAM = "size", "stream"  # before the names of its cases


def unseen_file(reference: Path) -> Path:
    return reference.with_name(f"{reference.stem}.unseen.npz")
