"""PyTorch's collectives through Keel, on a real GPU. docs/dev/gpu-tests.md describes the run."""
