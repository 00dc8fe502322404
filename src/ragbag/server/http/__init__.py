"""JSON over HTTP. A request becomes the message that gRPC would have carried, and takes the same path."""
