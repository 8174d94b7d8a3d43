"""The errors that hf_swa raises on purpose. The command line prints them without a traceback."""


class InputError(ValueError):
    """An argument, file or folder that cannot be used as given."""


class UnsupportedError(InputError, NotImplementedError):
    """A model or feature that hf_swa cannot compute exactly."""


class RollbackError(InputError, RuntimeError):
    """A cache was asked to go back to tokens that it has already dropped."""
