"""Caches: `Pages` store, `Sequences` count, a `Batch` places one step, and a `Ledger` commits it."""
