"""PyTorch's collectives through Keel, on a real GPU. docs/gpu-tests.md describes the run."""
