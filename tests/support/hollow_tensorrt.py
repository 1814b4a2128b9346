"""Objects in the image of the real bindings' classes, which cannot be made without TensorRT.

Each has exactly the real members, and takes only arguments that fit a real signature. It computes
nothing: it gives the answer that a test has set, or a blank of the declared type.
"""

import ast
import re
from types import SimpleNamespace

import numpy as np

MADE_BY_US = ("Builder", "Runtime", "OnnxParser", "Refitter", "OnnxParserRefitter")
_BLANKS = {"bool": True, "int": 0, "str": "", "None": None, "IHostMemory": b"plan"}
_PLAIN = {"bool": bool, "int": int, "SupportsInt": int, "str": str, "tuple": tuple, "list": list}
_PLAIN |= {"buffer": bytes, "Buffer": bytes, "ndarray": np.ndarray, "Dims": (tuple, list)}
_PLAIN |= {"List": (tuple, list), "Sequence": (tuple, list)}


def signatures(function):
    """Each overload in a pybind11 docstring: (name, type, is optional) triples, and the result."""
    found = []
    for listed, result in re.findall(r"(?m)^(?:\d+\. )?\w*\((.*)\) -> (.*)$", function.__doc__):
        listed = re.sub(r"<[^>]*>", "0", listed).replace("::", ".")
        arguments = ast.parse(f"def f({listed}): pass").body[0].args
        required = len(arguments.args) - len(arguments.defaults)
        triples = [
            (one.arg, _short(ast.unparse(one.annotation)), index >= required)
            for index, one in enumerate(arguments.args)
        ]
        found.append((triples[1:], _short(result)))
    return found


def _short(annotation):
    name = re.match(r"[\w.:]+", annotation)[0].replace("::", ".").rpartition(".")[2]
    return name.replace("IParserError", "ParserError")  # there, they give the C++ name


class Hollow:
    def __init__(self, trt, answers):
        self.trt, self.answers = trt, answers
        self.calls = []  # of ("Class.member", arguments)
        self._real, self._images = dict(vars(trt)), {}

    def arguments(self, member):
        return [arguments for name, arguments in self.calls if name == member]

    def image(self, name):
        if name not in self._images:
            real, members = self._real[name], {"__slots__": ("_values",)}
            for member in dir(real):
                found = getattr(real, member)
                if isinstance(found, property):
                    members[member] = self._property(f"{name}.{member}", found)
                elif member == "__getitem__" or (callable(found) and member[0] != "_"):
                    members[member] = self._method(f"{name}.{member}", found)
            if name in MADE_BY_US:
                members["__init__"] = self._method(f"{name}.__init__", real.__init__)
            self._images[name] = type(name, (), members)
        return self._images[name]

    def _fits(self, value, kind):
        if kind in _PLAIN:
            return isinstance(value, _PLAIN[kind])
        return isinstance(value, (self._real[kind], self._images.get(kind, ())))

    def _result(self, member, function, given, named):
        for parameters, result in signatures(function):
            names = [name for name, *_ in parameters]
            values = dict(zip(names, given, strict=False)) | named
            if len(values) == len(given) + len(named) and set(values) <= set(names):  # noqa: SIM102
                if all(
                    self._fits(values[name], kind) if name in values else optional
                    for name, kind, optional in parameters
                ):
                    self.calls.append((member, tuple(values.values())))
                    return result
        raise AssertionError(f"{member} does not take {given} {named}:\n{function.__doc__}")

    def _answer(self, member, result, *given):
        if member in self.answers:
            answer = self.answers[member]
            return answer(*given) if callable(answer) else answer
        return _BLANKS[result] if result in _BLANKS else object.__new__(self.image(result))

    def _method(self, member, real):
        def call(_, *given, **named):
            return self._answer(member, self._result(member, real, given, named), *given)

        return call

    def _property(self, member, real):
        def read(owner):
            result, held = self._result(member, real.fget, (), {}), getattr(owner, "_values", {})
            return held[member] if member in held else self._answer(member, result)

        def write(owner, value):
            self._result(member, real.fset, (value,), {})
            owner._values = {**getattr(owner, "_values", {}), member: value}

        return property(read, write if real.fset else None)


class Driver(SimpleNamespace):
    """The CUDA driver of a GPU of compute capability 9.9, on which every call succeeds."""

    def __getattr__(self, name):
        real = getattr(self.real, name)
        value = {"cuDeviceGetName": b"GPU", "cuDeviceGetAttribute": 9}.get(name, 1)
        return real if name[0] == "C" else lambda *_: (self.real.CUresult.CUDA_SUCCESS, value)
