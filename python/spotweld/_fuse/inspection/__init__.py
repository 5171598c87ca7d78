"""What looks at a model's calls.

`explain`, `verify`, `export`, strict mode and the first call's warning each follow a fused call as its `Observer`.
`quantize` probes the plain model.
"""
