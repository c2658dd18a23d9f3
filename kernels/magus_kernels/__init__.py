"""The Triton and native kernels, each beside its plain PyTorch twin."""
