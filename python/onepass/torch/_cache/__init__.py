"""The int8 key-value cache. Only `layers` imports Transformers, once a cache has been seen."""
