import contextlib
import io


def run(code):
    """What the code prints."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile(code, "snippet", "exec"), {"__name__": "snippet"})
    return printed.getvalue()
