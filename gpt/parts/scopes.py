"""Find the globals that a statement uses, by Python's rules of scope, and rename them."""

import ast
from collections.abc import Callable, Container, Iterator, Set
from typing import Any, NamedTuple

from gpt.parts.syntax import imports_in, walk_statements

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)

Rename = Callable[[str, tuple[str, ...]], tuple[str, int] | None]
"""From a global and the attributes after it to a new name, and how many attributes it replaces."""


class Scope(NamedTuple):
    hoisted: Set[str]
    """Names that count as globals even though an import inside the statement binds them."""
    function_locals: Set[str] = frozenset()
    class_locals: Set[str] = frozenset()
    kind: str = "module"

    def hides(self, name: str) -> bool:
        return name in self.function_locals or name in self.class_locals


class Use(NamedTuple):
    """A global with the attributes after it. For `a.b`, `nodes` are those of `a` and of `a.b`."""

    name: str
    attributes: tuple[str, ...]
    nodes: list[Any]
    scope: Scope


def bound_names(node: ast.AST) -> Iterator[str]:
    """The names that it binds in the scope where it stands."""
    if isinstance(node, DEFINITIONS):
        yield node.name
    elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif not isinstance(node, (ast.Lambda, *COMPREHENSIONS)):
        if isinstance(node, ast.ExceptHandler) and node.name:
            yield node.name
        for child in ast.iter_child_nodes(node):
            yield from bound_names(child)


def global_uses(node: Any, scope: Scope) -> Iterator[Use]:
    if isinstance(node, ast.Name | ast.Attribute):
        chain: list[Any] = [node]
        while isinstance(chain[0], ast.Attribute):
            chain.insert(0, chain[0].value)
        base = chain[0]
        if not isinstance(base, ast.Name):
            yield from global_uses(base, scope)
        elif not scope.hides(base.id) and (scope.kind != "class" or isinstance(base.ctx, ast.Load)):
            yield Use(base.id, tuple(link.attr for link in chain[1:]), chain, scope)
    elif isinstance(node, ast.Global):
        yield from (Use(name, (), [node], scope) for name in node.names)
    else:
        if isinstance(node, DEFINITIONS) and scope.kind == "module":
            yield Use(node.name, (), [node], scope)
        for child, its_scope in _children(node, scope):
            yield from global_uses(child, its_scope)


def _children(node: ast.AST, outer: Scope) -> Iterator[tuple[ast.AST, Scope]]:
    """With their scopes. Decorators, defaults and a comprehension's first iterable are outside."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, COMPREHENSIONS):
        first = node.generators[0]
        targets = {name for loop in node.generators for name in bound_names(loop.target)}
        inner = Scope(outer.hoisted, outer.function_locals | targets, kind="function")
        yield first.iter, outer
        yield from ((child, inner) for child in [*children, *first.ifs] if child is not first)
    elif isinstance(node, FUNCTIONS):
        body = node.body if isinstance(node.body, list) else [node.body]
        names = {name for statement in body for name in bound_names(statement)}
        imported = {found.name for statement in body for found in imports_in(statement, "")}
        names -= (outer.hoisted & imported) | declared_globals(node)
        names |= {a.arg for a in ast.iter_child_nodes(node.args) if isinstance(a, ast.arg)}
        inner = Scope(outer.hoisted, outer.function_locals | names, kind="function")
        yield from ((child, outer) for child in children if child not in body)
        yield from ((child, inner) for child in body)
    elif isinstance(node, ast.ClassDef):
        yield from ((child, outer) for child in children if child not in node.body)
        names = set()
        for statement in node.body:  # a class's variable hides a global only once it is set
            yield statement, Scope(outer.hoisted, outer.function_locals, names, "class")
            names = names | (set(bound_names(statement)) - outer.hoisted)
    else:
        yield from ((child, outer) for child in children)


def declared_globals(function: ast.AST) -> set[str]:
    statements = walk_statements(function)
    return {name for node in statements if isinstance(node, ast.Global) for name in node.names}


def rename_globals(tree: ast.AST, rename: Rename, hoisted: Set[str] = frozenset()) -> Any:
    """Changes the tree in place and returns it. Its imports of `hoisted` names are dropped."""
    replacements = {}
    for use in list(global_uses(tree, Scope(hoisted))):
        renamed = rename(use.name, use.attributes)
        if renamed is None:
            continue
        name, replaced_attributes = renamed
        node = use.nodes[replaced_attributes]
        if isinstance(node, ast.Global):
            node.names[node.names.index(use.name)] = name
        elif isinstance(node, DEFINITIONS):
            node.name = name
        else:
            text = f"globals()[{name!r}]" if use.scope.hides(name) else name
            replacements[node] = ast.parse(text, mode="eval").body

    class Replacer(ast.NodeTransformer):
        def visit(self, node: Any) -> ast.AST:
            if isinstance(node, ast.Import | ast.ImportFrom):
                node.names = [a for a in node.names if hoisted.isdisjoint(bound_names(a))]
                return node if node.names else ast.Pass()
            return replacements.get(node) or self.generic_visit(node)

    return Replacer().visit(tree)


def unused_name(wanted: str, taken: Container[str], suffix: str = "") -> str:
    """The first of name, name_2, name_3 and so on that is not taken."""
    name = wanted + suffix
    number = 1
    while name in taken:
        number += 1
        name = f"{wanted}_{number}{suffix}"
    return name
