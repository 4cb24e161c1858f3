"""Reads media files in worker processes, so that a media worker that crashes or hangs fails only its request.

Nothing here imports torch: a worker starts in a fraction of a second.
"""
