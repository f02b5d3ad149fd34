"""Plain PyTorch versions of the algorithms. They import nothing from jaxrl."""
