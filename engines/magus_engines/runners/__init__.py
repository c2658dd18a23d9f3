"""What runs a step of the decoder: plain, fused or native."""
