"""Helpers for the formats that torch writes: pickles, and the tensors in them."""
