"""What the last release offers, and the tests that hold later commits to it.

Each line of a `.txt` file is `name: facts`. A name or a fact may be added to the product, but none may go. At a
release, delete a file and run its test, which records it anew. The tests that need the shared cluster are in
`cluster/test_surface.py`. None may import an internal module.
"""
