"""Find the globals that a statement uses, by Python's rules of scope, and rename them."""

import ast
from collections.abc import Callable, Iterator
from typing import Any

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)

Resolve = Callable[[str, list[str]], tuple[str, int] | None]
"""From a global and the attributes after it to a new name, and how many attributes that covers."""


def bound_names(node: ast.AST) -> Iterator[str]:
    """Those that it binds in the scope that it stands in."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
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


class GlobalsRewriter(ast.NodeTransformer):
    def __init__(
        self, resolve: Resolve, is_hoisted: Callable[[str], bool] = lambda _: False
    ) -> None:
        """An import inside the statement is dropped if it binds a name that `is_hoisted`."""
        self.resolve, self.is_hoisted = resolve, is_hoisted
        self.function_locals: set[str] = set()
        self.class_locals: set[str] = set()
        self.is_top, self.in_class = True, False

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Name | ast.Attribute):
            return self._reference(node)
        if isinstance(node, ast.Import | ast.ImportFrom):
            node.names = [a for a in node.names if not self.is_hoisted(next(bound_names(a)))]
            return node if node.names else ast.Pass()
        if isinstance(node, ast.Global):
            node.names = [self._renamed(name) for name in node.names]
        if self.is_top and isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            node.name = self._renamed(node.name)
        if isinstance(node, (*FUNCTIONS, *COMPREHENSIONS, ast.ClassDef)):
            return self._scope(node)
        return self.generic_visit(node)

    def _renamed(self, name: str) -> str:
        return (self.resolve(name, []) or (name,))[0]

    def _reference(self, node: ast.Name | ast.Attribute) -> ast.AST:
        chain: list[ast.Attribute] = []
        base: ast.expr = node
        while isinstance(base, ast.Attribute):
            chain.insert(0, base)
            base = base.value
        if not isinstance(base, ast.Name):
            return self.generic_visit(node)
        shadowing = self.function_locals | self.class_locals
        if base.id in shadowing or (self.in_class and not isinstance(base.ctx, ast.Load)):
            return node
        if (found := self.resolve(base.id, [link.attr for link in chain])) is None:
            return node

        name, covered = found
        text = f"globals()[{name!r}]" if name in shadowing else name
        reference = ast.parse(text, mode="eval").body
        if covered == len(chain):
            return reference
        chain[covered].value = reference
        return node

    def _scope(self, node: Any) -> ast.AST:
        """What is not its body is evaluated outside it."""
        is_comprehension = isinstance(node, COMPREHENSIONS)
        if is_comprehension:
            first = self.visit(node.generators[0].iter)
            node.generators[0].iter = ast.Constant(None)
            body, bound = [node], [loop.target for loop in node.generators]
        else:
            body = bound = node.body if isinstance(node.body, list) else [node.body]
            node.body = []
            self.generic_visit(node)

        outer = self.function_locals, self.class_locals, self.is_top, self.in_class
        self.class_locals, self.is_top, self.in_class = set(), False, isinstance(node, ast.ClassDef)
        if not self.in_class:
            self.function_locals = self._locals(node, bound)
        if is_comprehension:
            self.generic_visit(node)
            node.generators[0].iter = first
        else:
            visited: list[Any] = []
            for statement in body:
                visited.append(self.visit(statement))
                if self.in_class:
                    self.class_locals |= {*bound_names(visited[-1])}
            node.body = visited[0] if isinstance(node, ast.Lambda) else visited
        self.function_locals, self.class_locals, self.is_top, self.in_class = outer
        return node

    def _locals(self, node: ast.AST, body: list[Any]) -> set[str]:
        names = {name for statement in body for name in bound_names(statement)}
        for inner in (inner for statement in body for inner in ast.walk(statement)):
            if isinstance(inner, ast.Global):
                names -= {*inner.names}
            elif isinstance(inner, ast.alias):
                names -= {*filter(self.is_hoisted, bound_names(inner))}
        if isinstance(node, FUNCTIONS):
            names |= {a.arg for a in ast.iter_child_nodes(node.args) if isinstance(a, ast.arg)}
        return self.function_locals | names
