"""Helpers that locate and decode bytes, for any format."""
