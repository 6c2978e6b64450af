"""What drives a cluster from outside."""
