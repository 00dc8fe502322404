"""Tests with programs that `make test` does not need. Run them with `make test-fleet`."""
