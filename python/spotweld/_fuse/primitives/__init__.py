"""The ops that Spotweld's own layers call. Each is plain PyTorch, and one op of a program."""
