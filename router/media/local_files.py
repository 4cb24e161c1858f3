"""Opens the files that `file://` URLs name, within the folders that the operator has allowed."""

import os
import stat
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote, urlsplit

_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # a pipe would wait for a writer


def open_local(url: str, folders: Sequence[Path]) -> BinaryIO:
    """`folders` are resolved. Raises ValueError, which does not tell what exists outside them."""
    if not folders:
        raise ValueError("file: URLs need the server's --allowed-local-media-path")
    parts = urlsplit(url)
    if parts.netloc not in ("", "localhost") or not parts.path.startswith("/"):
        raise ValueError("a file: URL must have the form file:///PATH")
    path = Path(os.path.realpath(unquote(parts.path, errors="surrogateescape")))
    folder = next((each for each in folders if path.is_relative_to(each)), None)
    if folder is None:
        raise ValueError("the file is outside the server's --allowed-local-media-path")
    try:
        with ExitStack() as stack:  # name by name, so that a link which has just been put on the way is not followed
            stack.callback(os.close, descriptor := os.open(folder, _READ))
            for name in path.relative_to(folder).parts:
                stack.callback(os.close, descriptor := os.open(name, _READ, dir_fd=descriptor))
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise ValueError("the URL does not name a regular file")
            return os.fdopen(os.dup(descriptor), "rb")
    except OSError as error:
        raise ValueError(f"cannot read the file: {error.strerror}") from error
