"""Caches: `Storage` store, `RowLengths` count, a `StepMetadata` places one step, and a `CacheManager` commits it."""
