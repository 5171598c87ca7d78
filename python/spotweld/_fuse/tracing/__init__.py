"""Reads a forward, and gives the programs that it stands for."""
