"""The options of `load`, and carrying them out: from a source to a Model or a bundle."""
