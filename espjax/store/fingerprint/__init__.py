"""A digest of an object, with all of the user's own code and data that it reaches.

The user's functions count by what they do (see `syntax`), with their defaults and whatever they
read: helpers, constants, closures, classes and other modules. Of `config.rate` or `config["rate"]`
only that entry counts. Arrays count by their bytes, and the name of an input file by what the file
holds. Module names and paths do not count, nor does anything that is not reached.

Libraries, espjax among them, count by name, and their objects by the arguments that are not
defaults, so that an upgrade changes no digest. A library is what pip took from an index.

It cannot see a file or a global that is looked up by a computed name while the code is traced. It
takes some things for a change that may be none: an array that was computed with other rounding, an
attribute that tracing changes, a library's function imported in another way, and another version
of Python for code that has no source.
"""

import collections
import contextlib
import enum
import functools
import hashlib
import importlib
import inspect
import os
import re
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from espjax._jax.garbage import uncollected
from espjax.store.fingerprint import edits, libraries, members
from espjax.store.fingerprint.libraries import is_own
from espjax.store.fingerprint.syntax import Form, Item, Reference, Text, form_of

_NUMBERS = {type(None), bool, int, float, complex}
_BY_REPR = {"datetime", "decimal", "fractions", "operator", "re"}
_FILE_NAME = re.compile(r"[^\n\0]{1,1024}\.(?!py$|log$)[A-Za-z]\w{0,7}")
_NUMBER = re.compile(r"#\d+")
_DEEPEST = 30  # data below this waits for its turn, as functions do, and so no stack overflows
_LONGEST = 10_000
_MISSING = object()


class Fingerprint(NamedTuple):
    code: str
    parts: dict[str, str]  # of each function, class and constant alone, to say which has changed


def fingerprint(value: Any) -> Fingerprint:
    """The same in every process, wherever the code lies."""
    walk = _Walk()
    with uncollected():
        texts = [walk.text(value), *walk.rest()]
    walk.note_versions()
    parts = {name: _digest(str(sorted(own)))[:6] for name, own in walk.parts.items()}
    return Fingerprint(_digest("\n".join(texts)), parts)


class _Walk:
    """Turns objects into text. The user's code is a number where it is met, and is read later."""

    def __init__(self) -> None:
        self.parts: dict[str, set[str]] = collections.defaultdict(set)  # namesakes share one
        self._pending: collections.deque[Any] = collections.deque()
        self._numbers: dict[int, tuple[Any, str]] = {}  # the object is held, lest its id be reused
        self._texts: dict[int, tuple[Any, str]] = {}
        self._optional: list[tuple[type, str, Any]] = []  # members that count if code names them
        self._attributes: set[str] = set()
        self._parameters: list[tuple[str, list[str]]] = []
        self._keywords = {("__call__", "train"), ("__call__", "training")}  # which espjax passes
        self._live: list[tuple[Any, str]] = []  # what can change in place, with its text
        self._depth = 0

    def rest(self) -> Iterator[str]:
        """The text of all that has been given a number, and of all that this reaches."""
        while self._pending:
            while self._pending:
                value = self._pending.popleft()
                self._live.append((value, text := self._numbered(value)))
                yield text
            named = [each for each in self._optional if each[1] in self._attributes]
            self._optional = [each for each in self._optional if each[1] not in self._attributes]
            yield from (f"{self.text(each[0])}.{self._member(*each)}" for each in named)
        for number, (function, names) in enumerate(self._parameters):
            used = (pair for pair in enumerate(names) if (function, pair[1]) in self._keywords)
            yield from (f"{number} takes {pair}" for pair in used)

    def note_versions(self) -> None:
        """A number means something only in this walk, so the object's own id takes its place."""
        ids = {
            number: f"{id(value)} {inspect.isfunction(value) and id(value.__code__)}"
            for value, number in self._numbers.values()
        }
        for value, text in self._live:
            edits.note(value, _NUMBER.sub(lambda number: ids.get(number[0], number[0]), text))

    def text(self, value: Any) -> str:
        if type(value) in _NUMBERS:
            return repr(value)
        if type(value) is str or isinstance(value, os.PathLike):
            return _file_or_text(value)
        if is_own(value) or self._depth > _DEEPEST:
            if id(value) not in self._numbers:
                self._numbers[id(value)] = value, f"#{len(self._numbers)}"
                self._pending.append(value)
            return self._numbers[id(value)][1]
        if id(value) not in self._texts:
            self._texts[id(value)] = value, f"^{self._depth}"  # in case it holds itself
            self._depth += 1
            text = self._data(value)
            self._depth -= 1
            self._live += [(value, text)] * is_own(type(value))
            self._texts[id(value)] = value, text if len(text) < _LONGEST else _digest(text)
        return self._texts[id(value)][1]

    def _numbered(self, value: Any) -> str:
        if not is_own(value):
            return self._data(value)
        if inspect.isfunction(value):
            return self._function(value)
        if inspect.ismodule(value):
            return self._call("module", members.of_module(value))
        self._optional += [(value, *member) for member in members.of_class(value, optional=True)]
        own = [self._member(value, *member) for member in members.of_class(value, optional=False)]
        # Flax names a layer for its class, and draws its weights by that name.
        head = f"class {value.__name__}{self.text(value.__bases__)}{members.field_names(value)}"
        self._note(value.__qualname__, head + str([text.partition("=")[0] for text in own]))
        return f"{head}: {own}"

    def _member(self, cls: type, name: str, value: Any) -> str:
        return f"{name}={self._note(f'{cls.__qualname__}.{name}', self.text(value))}"

    def _function(self, function: types.FunctionType) -> str:
        form, (*outer, name) = form_of(function.__code__), function.__qualname__.split(".")
        self._attributes |= form.attributes
        self._keywords |= form.keywords
        called = outer[-1] if outer and name == "__init__" else name
        self._parameters += [(called, form.parameters[0][1]), *form.parameters[1:]]
        folder = Path(function.__code__.co_filename).parent

        @functools.cache
        def read(token: Reference | Text) -> str:
            if isinstance(token, Text):
                return _file_or_text(token.value, folder)
            return self._reference(function, form, token)

        defaults = self.text([function.__defaults__, function.__kwdefaults__])
        if form.attributes & {"environ", "getenv"}:
            names = sorted(form.attributes & os.environ.keys())
            defaults += self.text({name: os.environ[name] for name in names})
        texts = [token if isinstance(token, str) else read(token) for token in form.tokens]
        pairs = zip(form.tokens, texts, strict=True)
        alone = (str(token) if isinstance(token, Reference) else text for token, text in pairs)
        self._note(function.__qualname__, " ".join([defaults, *alone]))
        return " ".join([defaults, *texts])

    def _reference(self, function: types.FunctionType, form: Form, reference: Reference) -> str:
        root, steps, _ = reference
        if any(Reference(root, steps[:n]) in form.written for n in range(len(steps) + 1)):
            return "state"
        value, name = _root(function, reference), root
        while steps and (inner := _step(value, steps[0])) is not _MISSING:
            value, name, steps = inner, name + _spelled(steps[:1]), steps[1:]
        if inspect.ismodule(value) and not is_own(value):
            return value.__name__ + _spelled(steps)  # as typed, which outlasts a library's inside
        if value is _MISSING:
            return name + _spelled(steps)
        text = self.text(value)
        return (text if is_own(value) else self._note(name, text)) + _spelled(steps)

    def _data(self, value: Any) -> str:
        kind = type(value)
        if isinstance(value, type) or inspect.ismodule(value):
            return f"{libraries.package_of(value)}.{value.__name__}"
        if isinstance(value, enum.Enum):
            return f"{self.text(kind)}({self.text(value.value)})"
        if isinstance(value, functools.partial):
            self._keywords |= {(getattr(value.func, "__name__", ""), k) for k in value.keywords}
            return self._call(f"partial{self.text([value.func, *value.args])}", value.keywords)
        if (inner := members.delegated(value)) is not None:
            return self.text(inner[0]) if len(inner) == 1 else f"wrapped{self.text(inner)}"
        if inspect.isfunction(value):
            return self._call(members.maker(value), members.of_closure(value))
        if not is_own(kind) and (plain := self._plain(value)):
            return plain
        return self._call(self.text(kind) + self._contents(value), members.of_instance(value))

    def _plain(self, value: Any) -> str:
        """The text of a library's object that is not made of its attributes."""
        kind = type(value)
        if kind in (list, tuple, dict, set, frozenset):
            return self._contents(value)
        if kind in (range, slice) or libraries.package_of(kind) in _BY_REPR:
            return repr(value)
        if isinstance(value, np.dtype):
            return str(value)
        if isinstance(value, jax.core.Tracer):  # which tracing left in an attribute
            return "tracer"
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            return f"key {self.text(jax.random.key_data(value))}"
        if hasattr(kind, "__array__"):
            array = np.asarray(value)
            held = self.text(array.tolist()) if array.dtype.hasobject else _bytes_digest(array)
            columns = list(value.columns) if hasattr(kind, "columns") else ""
            return f"{array.dtype}{array.shape}{columns} {held}"
        if callable(value) and isinstance(name := members.own_name(value), str):  # such as a ufunc
            return f"{libraries.package_of(value)}.{name}"
        return ""

    def _contents(self, value: Any) -> str:
        """What a container holds, or a subclass of a plain type."""
        if isinstance(value, bytes | bytearray):
            return hashlib.sha256(value).hexdigest()
        if isinstance(value, str | int | float):
            return next(t for t in (str, int, float) if isinstance(value, t)).__repr__(value)  # type: ignore[call-arg]
        if isinstance(value, set | frozenset):  # in an order that no hash decides
            return f"set{self._contents(sorted(value, key=lambda item: fingerprint(item).code))}"
        if isinstance(value, Mapping) and value is not os.environ:
            return f"{{{', '.join(f'{self.text(k)}: {self.text(value[k])}' for k in value)}}}"
        if isinstance(value, list | tuple | collections.deque):
            each = repr if set(map(type, value)) <= _NUMBERS else self.text
            return f"[{', '.join(map(each, value))}]"
        return ""

    def _call(self, name: str, arguments: Mapping[str, Any]) -> str:
        given = ", ".join(f"{key}={self.text(arguments[key])}" for key in sorted(arguments))
        return f"{name}({given})" if given else name

    def _note(self, name: str, text: str) -> str:
        if alone := _NUMBER.sub("", text):
            self.parts[name].add(alone)
        return text


def _root(function: types.FunctionType, reference: Reference) -> Any:
    name, scope = reference.root, function.__globals__
    if name == "__name__":
        return _MISSING
    if not reference.imported:
        return members.cells(function).get(name, scope.get(name, _MISSING))
    with contextlib.suppress(ImportError, ValueError, TypeError):  # it may be in a `try`
        if name.startswith(".") or libraries.is_own_package(name):
            return importlib.import_module(name, scope.get("__package__"))
    return _MISSING


def _step(holder: Any, step: str | Item) -> Any:
    """An entry or attribute that can be told apart from the rest of its holder."""
    if isinstance(step, Item):
        return holder.get(step.key, _MISSING) if type(holder) is dict else _MISSING
    if not inspect.ismodule(holder):
        return members.data_of(holder, step, _MISSING)
    if not is_own(holder):
        return _MISSING
    if step not in vars(holder) and hasattr(holder, "__path__"):  # it may be imported later
        with contextlib.suppress(ImportError):
            importlib.import_module(f"{holder.__name__}.{step}")
    return vars(holder).get(step, _MISSING)


def _spelled(steps: tuple[str | Item, ...]) -> str:
    return "".join(f"[{step.key!r}]" if isinstance(step, Item) else f".{step}" for step in steps)


def _file_or_text(value: str | os.PathLike, beside: Path | None = None) -> str:
    """A file stands for what it holds, and an absolute path for its last name."""
    name = os.fsdecode(value)
    with contextlib.suppress(OSError, ValueError):  # any text at all comes here
        for folder in (Path.cwd(), beside or Path()) if _FILE_NAME.fullmatch(name) else ():
            if (path := folder / name).is_file():
                return _file_digest(path, path.stat().st_size, path.stat().st_mtime_ns)
        if name.count(os.sep) > 1 and (path := Path(name)).is_absolute() and path.parent.is_dir():
            return "here" if path.suffix == ".py" or any(path.glob("*.py")) else repr(path.name)
    return repr(name)


@functools.cache
def _file_digest(path: Path, *_version: int) -> str:
    with path.open("rb") as file:
        return f"file {hashlib.file_digest(file, 'sha256').hexdigest()}"


def _bytes_digest(array: np.ndarray) -> str:
    return hashlib.sha256(array.ravel().view(np.uint8).data).hexdigest()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]
