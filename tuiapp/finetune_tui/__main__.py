"""Both `finetune-tui` and `python -m finetune_tui` start here."""

import os
import sys

from finetune_tui.old_python import exit_if_python_is_too_old


def main() -> None:
    exit_if_python_is_too_old()
    # The wizard skips the commands' imports, so that its first frame comes sooner.
    if len(sys.argv) == 1 and sys.stdin.isatty() and sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
        from finetune_tui.app import FinetuneApp

        sys.exit(FinetuneApp().run_and_get_exit_code())

    from finetune_tui.cli import run

    sys.exit(run(sys.argv[1:]))


if __name__ == "__main__":
    main()
