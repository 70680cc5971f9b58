"""A simulated `vllm` executable: real processes and real HTTP, with sleep in place of a model."""

VERSION = "0.32.0+simulated"
