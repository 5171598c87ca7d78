"""Follows a call of a fused model, for `explain`, `verify` and strict mode."""
