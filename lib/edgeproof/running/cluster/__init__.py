"""Spread the check loop's runs over Dask workers."""
