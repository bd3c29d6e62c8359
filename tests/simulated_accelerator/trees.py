"""An operation's arguments and results. torch's own pytree would take a third of the time."""


def mapped(kind, function, tree):
    """With `function` applied to each value of that kind."""
    if isinstance(tree, kind):
        return function(tree)
    if type(tree) in (list, tuple):
        return type(tree)([mapped(kind, function, one) for one in tree])
    if isinstance(tree, dict):
        return {name: mapped(kind, function, one) for name, one in tree.items()}
    return tree


def leaves(tree):
    if isinstance(tree, list | tuple | dict):
        parts = tree.values() if isinstance(tree, dict) else tree
        return [leaf for part in parts for leaf in leaves(part)]
    return [tree]
