"""Ray actors and their controller. The only package that imports Ray."""
