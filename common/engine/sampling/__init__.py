"""Chooses tokens from logits.

A choice depends only on its parameters and the tokens so far, so any node can resume a request. On a GPU, nothing
here waits for the device, and the launches do not grow with the batch unless its requests have constraints, or a
`top_p` with no `top_k`: whole vocabularies are sorted a few dozen at a time.
"""
