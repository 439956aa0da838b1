"""What a function does, in a form that comments, layout, annotations and local names do not change.

The form comes from the source, so that it is the same under every version of Python. Where there
is none, as for `python -c`, or the file no longer holds the code that is running, it comes from
the bytecode.
"""

import __future__

import ast
import collections
import contextlib
import dataclasses
import dis
import functools
import itertools
import linecache
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp

_IDLE_FIELDS = {"ctx", "kind", "annotation", "returns", "type_comment", "type_params", "simple"}
_IDLE_STATEMENTS = ast.Pass | ast.Assert | ast.Global | ast.Nonlocal | ast.Import | ast.ImportFrom
_IDLE_METHOD = re.compile(r"print|debug|info|warn(ing)?|error|assert_\w+")
_IDLE_OPERATIONS = {"NOP", "EXTENDED_ARG", "PUSH_NULL", "MAKE_CELL", "NOT_TAKEN"}
_CHANGING_CALLS = {"append", "extend", "add", "update", "insert", "clear"}


class Item(NamedTuple):
    """A step of a reference that is a subscript, and no attribute."""

    key: Any


class Reference(NamedTuple):
    """Something outside of a function that it reads, such as `config.rates["actor"]`."""

    root: str
    steps: tuple[str | Item, ...] = ()
    imported: bool = False  # the root is a module that the function imports, perhaps with dots


class Text(NamedTuple):
    """A string in the code, which may name a file."""

    value: str


@dataclasses.dataclass
class Form:
    tokens: list[str | Reference | Text] = dataclasses.field(default_factory=list)
    written: set[Reference] = dataclasses.field(default_factory=set)  # counters, caches and logs
    attributes: set[str] = dataclasses.field(default_factory=set)  # all that it may ask of objects
    # A parameter's name matters only if a call uses it. Both are by the function's name.
    parameters: list[tuple[str, list[str]]] = dataclasses.field(default_factory=list)
    keywords: set[tuple[str, str]] = dataclasses.field(default_factory=set)


@functools.cache  # also so that editing a file changes nothing for a job that is under way
def form_of(code: CodeType) -> Form:
    linecache.checkcache(code.co_filename)
    source = "".join(linecache.getlines(code.co_filename))
    flags = code.co_flags & __future__.annotations.compiler_flag
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        namesakes = _functions(source, flags).get(code.co_qualname, {})
        # A notebook compiles each statement apart, which gives slightly other instructions.
        if node := namesakes.get(_key(code)) or _with_instructions(code, namesakes):
            return _Reader(node).form
    return _from_bytecode(code)


class _Key(NamedTuple):
    """A compiled function without its place in the file."""

    instructions: bytes
    names: tuple
    constants: tuple


def _key(code: CodeType) -> _Key:
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_argcount
    constants = (_key(c) if isinstance(c, CodeType) else repr(c) for c in code.co_consts)
    return _Key(code.co_code, names, tuple(constants))


class _Found(NamedTuple):
    node: Function
    code: CodeType


def _with_instructions(code: CodeType, namesakes: dict[_Key, _Found]) -> _Found | None:
    wanted = namesakes and _from_bytecode(code).tokens
    return next((f for f in namesakes.values() if _from_bytecode(f.code).tokens == wanted), None)


@functools.lru_cache(maxsize=64)
def _functions(source: str, flags: int) -> dict[str, dict[_Key, _Found]]:
    """The functions of a file or a cell, by their names and what they compile to."""
    with warnings.catch_warnings(action="ignore"):  # the import has shown them
        tree, nodes, lines = ast.parse(source), dict[int, Function](), source.count("\n") + 2
        for node in (node for node in ast.walk(tree) if isinstance(node, Function)):
            if isinstance(node, ast.Lambda):  # several may share a line, so each gets its own
                node.lineno = node.end_lineno = lines + len(nodes)
                node.col_offset = node.end_col_offset = 0
            nodes[[*getattr(node, "decorator_list", ()), node][0].lineno] = node
        flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        compiled = compile(tree, "", "exec", flags, dont_inherit=True)
    found: dict[str, dict[_Key, _Found]] = collections.defaultdict(dict)
    for code in _nested(compiled):
        if code.co_firstlineno in nodes:
            found[code.co_qualname][_key(code)] = _Found(nodes[code.co_firstlineno], code)
    return found


def _nested(code: CodeType) -> Iterator[CodeType]:
    for inner in (constant for constant in code.co_consts if isinstance(constant, CodeType)):
        yield inner
        yield from _nested(inner)


class _Reader:
    """Writes down a function's tree. A local is the number of its first appearance."""

    def __init__(self, found: _Found) -> None:
        self.form = Form()
        # What each local stands for: what was imported, its number, or None until it has one.
        self._scopes: list[dict[str, Reference | str | None]] = []
        self._numbers = itertools.count()
        self._add = self.form.tokens.append
        self._function(found.node)  # the values of its defaults and decorators are at hand

    def _read(self, node: Any) -> None:
        if isinstance(node, list):
            self._add("[")
            for each in node:
                self._read(each)
            self._add("]")
        elif isinstance(node, ast.Constant):
            self._constant(node.value)
        elif isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            self._access(node)
        elif isinstance(node, Function):
            self._read([*getattr(node, "decorator_list", ()), *node.args.defaults])
            self._read(node.args.kw_defaults)
            self._add(self._local(getattr(node, "name", "")))
            self._function(node)
        elif isinstance(node, _Comprehension):
            first, *others = node.generators
            self._read([type(node).__name__, first.iter])  # which alone is read outside
            with self._scope([each.target for each in node.generators]):
                made = [getattr(node, name) for name in node._fields if name != "generators"]
                self._read([first.target, first.ifs, others, made])
        elif isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call):
            self._read(ast.Raise(node.exc.func, None))  # without its message
        elif isinstance(node, ast.AnnAssign):
            self._read(ast.Assign([node.target], node.value) if node.value else ast.Pass())
        elif not isinstance(node, ast.AST):
            self._add(repr(node))
        elif not self._is_idle(node):
            self._fields(node)

    def _fields(self, node: ast.AST) -> None:
        if isinstance(node, ast.Call):
            callee = node.args[0] if _last_name(node.func) == "partial" and node.args else node.func
            self.form.keywords |= {(_last_name(callee), each.arg or "") for each in node.keywords}
        self._add(f"{type(node).__name__}(")
        for name, value in ast.iter_fields(node):
            if isinstance(node, ast.JoinedStr):  # Python 3.12 adds empty pieces
                value = [piece for piece in value if getattr(piece, "value", None) != ""]
            if value is not None and value != [] and name not in _IDLE_FIELDS:
                self._add(name)
                self._read(self._local(value) if name in ("name", "rest") else value)
        self._add(")")

    def _function(self, node: Function) -> None:
        given = node.args
        listed = [each.arg for each in (*given.posonlyargs, *given.args)]
        self.form.parameters.append((getattr(node, "name", ""), listed))
        starred = [each.arg for each in (given.vararg, given.kwarg) if each]
        named = [each.arg for each in given.kwonlyargs]
        self._add(f"def({len(listed)}, {bool(given.vararg)}, {bool(given.kwarg)}, {named})")
        body = node.body if isinstance(node.body, list) else [ast.Return(node.body)]
        with self._scope(body, [*listed, *starred, *named]):
            self._read(body)

    def _is_idle(self, node: ast.AST) -> bool:
        """Whether a statement decides no number. One that fills a log marks that as written."""
        value = node.value if isinstance(node, ast.Expr) else None
        if isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute):
            holder = value.func.attr in _CHANGING_CALLS and self._reference(value.func.value)
            self.form.written |= {holder} if holder else set()
        called = value.func if isinstance(value, ast.Call) else None
        method, name = getattr(called, "attr", ""), getattr(called, "id", "")
        says = bool(_IDLE_METHOD.fullmatch(method)) or name == "print"
        return says or isinstance(value, ast.Constant) or isinstance(node, _IDLE_STATEMENTS)

    def _constant(self, value: Any) -> None:
        if isinstance(value, str):
            self.form.attributes.add(value)  # as for `getattr`
        self._add(Text(value) if isinstance(value, str) else repr(value))

    def _access(self, node: ast.Name | ast.Attribute | ast.Subscript) -> None:
        writes = not isinstance(node.ctx, ast.Load)
        if reference := self._reference(node):
            self.form.attributes.update(str(getattr(s, "key", s)) for s in reference.steps)
            self.form.written |= {reference} if writes else set()
            self._add(reference)
        elif isinstance(node, ast.Name):
            self._add(self._local(node.id))
        else:
            if isinstance(node, ast.Attribute):
                self.form.attributes.add(node.attr)
            elif writes and (holder := self._reference(node.value)):
                self.form.written.add(holder)
            self._fields(node)

    def _reference(self, node: ast.AST) -> Reference | None:
        if isinstance(node, ast.Name):
            meant = self._scope_of(node.id).get(node.id, Reference(node.id))
            return meant if isinstance(meant, Reference) else None
        step: str | Item
        if isinstance(node, ast.Attribute):
            step = node.attr
        elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            step = Item(node.slice.value)
        else:
            return None
        holder = self._reference(node.value)
        return holder and holder._replace(steps=(*holder.steps, step))

    def _local(self, name: str) -> str:
        if (scope := self._scope_of(name)) and scope[name] is None:
            scope[name] = f"${next(self._numbers)}"
        return str(scope.get(name, name))

    def _scope_of(self, name: str) -> dict[str, Reference | str | None]:
        return next((scope for scope in reversed(self._scopes) if name in scope), {})

    @contextlib.contextmanager
    def _scope(self, body: Iterable[ast.AST], parameters: Sequence[str] = ()) -> Iterator[None]:
        self._scopes.append({**_bound_in(body), **dict.fromkeys(parameters)})
        for name in parameters:
            self._local(name)
        yield
        self._scopes.pop()


def _bound_in(body: Iterable[ast.AST]) -> dict[str, Reference | None]:
    """The locals of a scope, each with what was imported under its name."""
    bound: dict[str, Reference | None] = {}
    outer, pending = set[str](), list(body)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            bound[node.id] = None
        elif isinstance(node, ast.Global | ast.Nonlocal):
            outer.update(node.names)
        elif isinstance(node, ast.Import):
            for each in node.names:
                module = each.name if each.asname else each.name.partition(".")[0]
                bound[each.asname or module] = Reference(module, (), imported=True)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            bound |= {e.asname or e.name: Reference(module, (e.name,), True) for e in node.names}
        elif isinstance(node, ast.comprehension):
            pending += [node.iter, *node.ifs]
        else:
            if name := getattr(node, "name", None) or getattr(node, "rest", None):
                bound[name] = None
            if not isinstance(node, Function | ast.ClassDef):
                pending += ast.iter_child_nodes(node)
    return {name: imported for name, imported in bound.items() if name not in outer}


def _last_name(node: ast.AST) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


@functools.cache
def _from_bytecode(code: CodeType) -> Form:
    form, numbers = Form(), dict[str, int]()
    form.tokens += _instructions(code, form, numbers, set(code.co_freevars))
    form.parameters.append((code.co_name, list(code.co_varnames[: code.co_argcount])))
    logs = (t for t in form.tokens if isinstance(t, Reference) and t.steps[-1:] == ("append",))
    form.written |= {log._replace(steps=log.steps[:-1]) for log in logs}
    return form


def _instructions(code: CodeType, form: Form, numbers: dict[str, int], free: set[str]) -> list:
    """`free` are the variables that come from outside of the outermost function."""

    def local(name: str) -> int:
        return numbers.setdefault(name, len(numbers))

    form.attributes.update(code.co_names)
    tokens: list = [f"def{[*map(local, code.co_varnames[: code.co_argcount])]}"]
    listed = list(dis.get_instructions(code))
    targets = [each.offset for each in listed if each.is_jump_target]
    for each in listed:
        name, value = each.opname.replace("LOAD_METHOD", "LOAD_ATTR"), each.argval
        value = code.co_consts[each.arg or 0] if each.opcode in dis.hasconst else value
        tokens += ["target"] * each.is_jump_target
        if name == "LOAD_ATTR" and isinstance(tokens[-1], Reference):
            tokens[-1] = tokens[-1]._replace(steps=(*tokens[-1].steps, value))
        elif name.endswith(("_GLOBAL", "_NAME")) or (name.endswith("_DEREF") and value in free):
            tokens += [name, Reference(value, imported=name == "IMPORT_NAME")]
            form.written |= {tokens[-1]} if name.startswith("STORE") else set()
        elif isinstance(value, CodeType):
            outer = {variable: local(variable) for variable in value.co_freevars}
            own = {variable: number for number, variable in enumerate(sorted(outer, key=local))}
            tokens += [str(sorted(outer.values())), *_instructions(value, form, own, free & {*own})]
        elif each.opcode in dis.hasjrel:
            tokens.append(f"{name} {targets.index(value) if value in targets else ''}")
        elif each.opcode in (*dis.haslocal, *dis.hasfree) and name != "MAKE_CELL":
            variables = value if isinstance(value, tuple) else [value]
            tokens.append(name if name == "LOAD_CLOSURE" else f"{name} {[*map(local, variables)]}")
        elif each.opcode in dis.hasconst and isinstance(value, str):
            tokens += [name, Text(value)]
        elif name not in _IDLE_OPERATIONS:
            shown = sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)
            tokens.append(f"{name} {shown}")
    return tokens
