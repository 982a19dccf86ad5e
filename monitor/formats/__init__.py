"""One module per format: bytes in, named tensors that can be read in pieces out."""
