import os
import sys

from triptych import preload


def main() -> None:
    if not sys.stderr.isatty():  # transformers follows this too
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if sys.argv[1:2] in (["up"], ["serve"], ["device"]) and not {"--help", "-h"} & {
        *sys.argv
    }:  # the fork server's imports take longest, so they begin before ours
        preload.start()
    from triptych.cli import app

    app(prog_name="triptych")


if __name__ == "__main__":
    main()
