"""All backends share these helpers."""
