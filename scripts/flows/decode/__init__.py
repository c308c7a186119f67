"""Language models with a KV cache: export, record, and check the cache, weights and package."""
