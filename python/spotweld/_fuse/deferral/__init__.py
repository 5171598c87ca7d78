"""Fuses through any forward, by running its Python at every call and putting off its ops.

Under a `Tape`, an op that may wait joins a `Batch` and returns a `Placeholder`, whose sizes come from a `Forecast`. The
batch runs, as a cached program, when something needs a value or the call ends. Each placeholder then becomes a tensor.
"""
