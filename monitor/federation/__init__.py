"""Federated learning: rounds, clients, their rules, and the hooks that save them."""
