"""The host's share of the GPU path at the 7B model's shapes, with the device's work stubbed out."""
