"""The package's one exception of its own."""


class DeviceError(RuntimeError):
    """A device or its runtime is missing, or cannot do the work that was asked of it."""
