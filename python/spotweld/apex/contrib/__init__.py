"""Stands for `apex.contrib`."""
