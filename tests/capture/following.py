"""A tracer whose symbols are copies of the leaves, so a run's result can be compared with the plain one."""

import numpy as np

from numgemm.capture.surroundings import followed, run


class Array(np.ndarray):
    pass


class Float(float):
    pass


class Int(int):
    pass


class Tracer:
    def __init__(self):
        self.leaves, self.names, self.are_arguments, self.called, self.refusals = [], [], [], [], []

    def is_leaf(self, value, is_whole_argument):
        if is_whole_argument and type(value) in (list, tuple):
            return bool(value) and all(type(item) in (int, float) for item in value)
        return type(value) in (np.ndarray, int, float)

    def leaf(self, value, name, is_argument):
        self.leaves.append(value)
        self.names.append(name)
        self.are_arguments.append(is_argument)
        if type(value) in (int, float):
            return (Int if type(value) is int else Float)(value)
        return np.array(value).view(Array)

    def library(self, function):
        self.called.append(function)
        if type(function).__name__ == "Fused":
            return followed(function.__wrapped__)
        if function is type:
            return lambda x: {Array: np.ndarray, Float: float, Int: int}.get(type(x), type(x))
        return function

    def class_check(self, cls):
        return lambda: None

    def is_symbol(self, value):
        return type(value) in (Array, Float, Int)

    def refuse(self, reason):
        self.refusals.append(reason)
        raise TypeError(reason)


class Trace(Tracer):
    def __init__(self, function, /, *arguments, **keywords):
        super().__init__()
        self.call = function, arguments, keywords
        self.result, self.reader = run(*self.call, self)
        assert not self.refusals
        assert [id(leaf) for leaf in self.reader(*self.call)] == [id(leaf) for leaf in self.leaves]

    def today(self):
        """The leaves by name, or None."""
        leaves = self.reader(*self.call)
        return leaves if leaves is None else dict(zip(self.names, leaves, strict=True))
