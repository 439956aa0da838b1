"""Plumbing around JAX: keys, compiling, bit widths and batching. It knows nothing of learning."""
