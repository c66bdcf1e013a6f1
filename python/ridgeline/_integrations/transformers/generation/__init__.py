"""The decoding loop that `accelerate` gives transformers' `generate`."""
