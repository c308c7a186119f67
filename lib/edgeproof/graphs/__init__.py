"""What is known of a graph, in types that know no file format."""

from edgeproof.graphs.graph import Graph, Tensor

__all__ = ["Graph", "Tensor"]
