"""Continuous batching: the step loop, the scheduler, the executor and the sampler."""
