class RequestError(RuntimeError):
    """Ends one request."""
