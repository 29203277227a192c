"""PyTorch's symbolic trace of a module, the guards under which it holds, and its terms."""
