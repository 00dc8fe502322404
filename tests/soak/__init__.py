"""A seeded soak of a real server. Run it with `make soak`."""
