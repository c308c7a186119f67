"""A head of Spark's size: the export's memory."""

from measure import Result, cost

from support.heads import seeded_head
from support.steps import command


def run(folder):
    # The outlier makes the export try both recipes, which is its most costly path.
    head = seeded_head(folder, 2048, 131072, outlier=True, rows=(256, 256))
    weights_mb, head.matrix = head.matrix.nbytes / 1e6, None
    peak_mb = cost(command("export_head.py", *head.export_flags()), folder).peak_mb
    yield Result("Spark-size head export: peak memory / weights", peak_mb, weights_mb, "MB", "<", 3)
