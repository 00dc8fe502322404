"""The generated stubs, and the codec between their messages and the core types."""
