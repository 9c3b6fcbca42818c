"""Turns whatever went wrong into something that can be stored."""

import errno
import traceback

from pytest_nasde.errors import ConfigError, Fault, InfrastructureError
from pytest_nasde.results.records import Failure
from pytest_nasde.trial.redaction import Redactor


def failure_of(error: Exception, redactor: Redactor) -> Failure:
    if getattr(error, "errno", None) in {errno.ENOSPC, errno.EDQUOT} or "No space left on device" in str(error):
        kind, message = Fault.DISK, f"the disk is full: {error}"
    elif isinstance(error, InfrastructureError):
        kind, message = error.kind, str(error)
    elif isinstance(error, ConfigError):
        kind, message = Fault.SETUP, str(error)
    else:
        kind, message = Fault.CRASH, f"{type(error).__name__}: {error}\n{''.join(traceback.format_exception(error))}"
    return Failure(kind=kind.value, message=redactor.text(message))
