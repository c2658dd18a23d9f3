"""The decoder on a GPU: fused Triton kernels, flash attention and CUDA graphs."""
