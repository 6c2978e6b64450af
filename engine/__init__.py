"""All that touches tensors. Runs without Ray, ZMQ, msgspec or gRPC."""
