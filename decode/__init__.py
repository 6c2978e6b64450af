"""The decode role: receives or computes a prompt's KV, then makes every token."""
