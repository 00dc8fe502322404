"""The gRPC server: services, workers, reload and metrics."""
