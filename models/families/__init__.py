"""One file for each family of decoders."""
