"""The package's one exception of its own."""


class DeviceError(RuntimeError):
    """A device or its runtime is missing, or cannot do the work that was asked of it."""


class Stale(Exception):
    """A fused function's trace does not hold for this call. Nothing has been written."""


class OtherKinds(Stale):
    """The types and ranks alone show that."""
