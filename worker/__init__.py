"""What the two roles share: the loop's thread, the gRPC service and start-up."""
