"""This package writes a model as a checkpoint that `load` and transformers both read."""
