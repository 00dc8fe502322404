"""The Dockerfile and the manifest, without a container engine. Run these with `make test-image`."""
