"""Other machines: one step over ssh, or the check loop's cases over a Dask cluster."""
