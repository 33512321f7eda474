"""This package records the native launches of a step, so that they can run again without Python."""
