"""A griffe extension: the reference shows the fields of envs and time steps as arguments."""

import griffe


class PyTreeNodesAreDataclasses(griffe.Extension):
    """flax makes them dataclasses at run time, which a static loader cannot see."""

    def on_package(self, *, pkg, **_):
        for module in pkg.modules.values():
            if not module.is_alias:
                self.on_package(pkg=module)
        for cls in pkg.classes.values():
            if not cls.is_alias and any(map(_extends_pytree_node, [cls, *cls.mro()])):
                name = griffe.ExprName("dataclasses.dataclass")
                cls.decorators.append(griffe.Decorator(name, lineno=None, endlineno=None))


def _extends_pytree_node(cls):
    return any(base.canonical_path == "flax.struct.PyTreeNode" for base in cls.bases)
