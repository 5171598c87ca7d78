"""Turns a stretch of a program's ops into a graph of the core's, and compiles it."""
