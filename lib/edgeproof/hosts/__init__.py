"""Other machines: one step over ssh, or the check loop's rows over a Dask cluster."""
