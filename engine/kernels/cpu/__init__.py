"""The tuned CPU path: C++ kernels, their build and their Python face."""
