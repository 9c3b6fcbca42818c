class InvoicerError(Exception):
    """A problem the user can fix. The command line prints the message and exits with status 1."""
