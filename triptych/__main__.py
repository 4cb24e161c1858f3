import sys

from triptych import preload


def main() -> None:
    if sys.argv[1:2] == ["up"]:  # the fork server's imports take longest, so they begin before ours
        preload.start()
    from triptych.cli import app

    app(prog_name="triptych")


if __name__ == "__main__":
    main()
