"""What all variants of one run share: its steps, its limits and its bundles."""

import os
import re
import shutil
from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Sequence

from edgeproof import machine
from edgeproof.compare.limits import FLAGS
from edgeproof.errors import GateFailure
from edgeproof.steps.step import Step
from edgeproof.storage.files import relative, write_bytes
from flows.bundle.app import LICENCE_NAME
from flows.figures.variants import Variant
from flows.qualify.folder import Folder
from flows.qualify.place import Place
from flows.qualify.steps import Steps
from flows.sources.checkpoints import Source
from flows.sources.earlier import free_place, is_bundle, withdraw


class Run(ABC):
    def __init__(
        self, step: Step, flags: Namespace, folder: Folder, place: Place, source: Source | None
    ) -> None:
        self.step, self.flags, self.folder, self.place = step, flags, folder, place
        self.steps, self.source = Steps(flags.root, step.log()), source
        self.public_notes: list[str] = []
        self.threads = flags.threads or machine.default_threads(4)
        self.column = [f"--text-column={flags.text_column}"] if flags.text_column else []
        self.named = [f"--model={flags.model}", f"--name={folder.model.name}"]
        self.exported_as = [*self.named, f"--runtime={folder.runtime}"]
        self.exported_as += [f"--length={flags.length}"] if flags.length else []

    @abstractmethod
    def export(self) -> None: ...

    @abstractmethod
    def variant(self, name: str) -> list[Variant]:
        """One for each of its graphs. Those that pass are bundled."""

    def limits(self, variant: str, names: Sequence[str] = tuple(FLAGS)) -> list[str]:
        """The user's limits say what rounding may cost, so fp32 keeps its own."""
        given = {name: getattr(self.flags, name) for name in names if variant != "fp32"}
        return [f"--{n.replace('_', '-')}={x}" for n, x in given.items() if x is not None]

    def bundle(self, graphs: list[Variant], place: Place, *words: object) -> None:
        """Of the graphs that `words` name. Those that passed are among them."""
        passed = [graph for graph in graphs if graph.passed]
        variant = graphs[0].precision
        bundle = self.folder.bundle(variant)
        if not passed:
            if is_bundle(bundle):
                withdraw(bundle, f"{variant} has not passed this time")
            return
        name = re.sub("[^a-z0-9]+", "_", f"{self.folder.model.name} {variant}".lower())
        words += (
            f"--output-dir={bundle}",
            f"--provider={place.provider}",
            f"--app={self.folder.app}",
        )
        words += (f"--component={name}{place.component_suffix}",)
        words += (f"--sign-key={self.flags.sign_key}",) if self.flags.sign_key else ()
        if bundle.is_dir() and not is_bundle(bundle):  # a damaged one must not stop every run
            os.renames(bundle, free_place(bundle.parent) / bundle.name)
        self.steps.must("", "bundle_head", bundle.with_name(f"{bundle.name}.bundling.json"), *words)
        if self.steps.exit_code(f"{variant}: bundling", "verify_bundle", bundle):
            raise GateFailure(f"{bundle} does not verify. See {self.steps.log}.")
        for graph in passed:
            graph.bundle = relative(bundle, self.folder.model)

    def add_licence(self) -> None:
        """To the application's files."""
        name, files = self.source.licence() if self.source else (None, [])
        for file in files:
            shutil.copyfile(file, self.folder.app / file.name)
        write_bytes(self.folder.app / LICENCE_NAME, (name or "").encode())
