"""All that a check of one graph has shown, before it is put into words."""

from dataclasses import dataclass, field

from edgeproof.backends.processors import CPU
from edgeproof.check.sizes import OtherCases
from edgeproof.check.stream import Stream
from edgeproof.compare.judge import Judge
from edgeproof.graphs import Graph
from edgeproof.proof.costs import Cost
from edgeproof.proof.result import Proof
from edgeproof.running.examination import Examination
from edgeproof.steps.findings import Conclusion


@dataclass
class CheckResult:
    graph: Graph | None  # None where only its outputs were given
    judge: Judge
    examined: Examination  # of the graph as it ships
    target: str = CPU
    proof: Proof | None = None
    # The proof has shown that all of the difference is a cost, though it exceeds the noise.
    costs_more_than_noise: bool = False
    saturates: bool = False  # on the processor that ran it, and so much that the outputs show it
    costliest: list[Cost] = field(default_factory=list)
    other_cases: OtherCases = field(default_factory=OtherCases)
    stream: Stream | None = None
    in_fp16: Conclusion | None = None  # where it fails only once each tensor is rounded to fp16

    @property
    def stores_two_bits(self) -> bool:
        """No default gates cover that, so it needs limits of the user's own."""
        has_them = self.graph is not None and self.graph.has_two_bit_weights
        return has_them and not self.judge.limits.fixed_by_user
