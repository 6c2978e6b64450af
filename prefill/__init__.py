"""The prefill role: computes a prompt's KV and sends it. It never samples."""
