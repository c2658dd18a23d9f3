"""The entry point of the `magus` command."""

from magus.cli import interrupts


def main() -> None:
    interrupts.install()
    try:
        try:
            from magus.cli import app

            app.main()
        finally:
            was_interrupted = interrupts.interrupted.is_set()
            interrupts.interrupted.set()  # nothing is left to unwind, so another one leaves at once
            if was_interrupted:  # whatever a library has turned that into
                interrupts.leave()
    except KeyboardInterrupt:
        interrupts.leave()


if __name__ == "__main__":
    main()
