"""The ops that Spotweld's own layers call, and dropout's two halves. Each is plain PyTorch, and one op of a program."""
