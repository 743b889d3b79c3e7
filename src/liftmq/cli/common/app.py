"""What every command shares: parsing rules, the version, and how errors become exit statuses."""

import io
import os
import signal
import sys
from typing import NoReturn

from cyclopts import App, CycloptsError, Parameter, UnusedCliTokensError

from liftmq.cli.common.output import escape
from liftmq.client.errors import UsageError
from liftmq.errors import LiftmqError
from liftmq.version import VERSION, build_kind

FAILED = 1
BAD_USAGE = 2


def new_app(name: str, summary: str | None = None) -> App:
    return App(
        name=name,
        help=summary,
        help_format="plaintext",
        version=f"liftmq {VERSION} ({build_kind()})",
        default_parameter=Parameter(negative=(), json_list=False),
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )


def run(app: App) -> NoReturn:
    """A command returns None or its exit status, or raises LiftmqError with the text to show."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for text that the locale cannot show
    try:
        status = app(sys.argv[1:], exit_on_error=False, print_error=False)
        sys.stdout.flush()
    except UnusedCliTokensError as error:
        extra = " ".join(error.unused_tokens or ())
        status = _fail(
            app, f"Too many arguments: {extra}. Quote text that has spaces. See --help.", BAD_USAGE
        )
    except CycloptsError as error:
        status = _fail(app, f"{error} See --help.", BAD_USAGE)
    except BrokenPipeError:  # as in `liftmq config | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    except UsageError as error:
        status = _fail(app, str(error), BAD_USAGE)
    except (LiftmqError, OSError) as error:
        status = _fail(app, str(error), FAILED)
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except Exception as error:
        if os.environ.get("LIFTMQ_DEBUG"):
            raise
        status = _fail(app, f"Internal error: {error!r}. LIFTMQ_DEBUG=1 shows where.", FAILED)
    sys.exit(status)


def _fail(app: App, message: str, status: int) -> int:
    for line in message.split("\n"):
        print(f"{app.name[0]}: {escape(line)}", file=sys.stderr)
    return status
