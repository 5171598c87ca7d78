"""Traces a plain forward once, into a program and the guard under which that program stands for it.

A forward is plain if it can run in a `Sandbox`, which allows a short list of things. `deferral` takes all others.
"""
