"""The model families, each cut to one rank's share."""
