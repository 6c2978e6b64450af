"""Moves pages between a rank's device pools, its host tier and storage."""
