"""These wrappers show a kernel to autograd and to `torch.compile` as one operator."""
