"""Layouts of particular trainers, most of which save one file for each rank."""
