"""Real training runs, healthy and with one fault each, put through `ckptmon run --once`."""
