"""TorchInductor, the compiler behind torch.compile."""
