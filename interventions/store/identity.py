"""Which model this is. Sweeps, probes and output folders all ask here.

A model is its weights and its settings. A sweep must also know the model's code: that of a
built-in model goes by its class's name, which lasts across versions of JAX, and any other by the
program that it traces to.
"""

import hashlib
import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from interventions.settings import Settings
from interventions.sites import Causal, step_axis
from interventions.store.functions import traced
from interventions.store.trees import digest
from interventions.tap import Tap

# For each package of built-in models, the functions and classes that it defined, by owner and name.
_BUILT_IN: dict[str, dict[Any, dict[str, Any]]] = {}


class Identity(NamedTuple):
    """The SHA-256 of a model's weights, and its settings as `settings_of` gives them."""

    weights: str
    settings: dict[str, Any]

    @classmethod
    def of(cls, model: Any) -> "Identity":
        """Returns a model's identity. Its devices and the type that it computes in do not count."""
        return cls(digest(model), settings_of(model))

    def hashed(self) -> str:
        """Returns one SHA-256 for both parts."""
        return hashlib.sha256(json.dumps(self, sort_keys=True).encode()).hexdigest()


def settings_of(model: Any) -> dict[str, Any]:
    """Returns the fields of a model's config that are not at their defaults, as JSON values.

    Adding a field therefore changes no identity, and a field's default may never change.
    """
    if not isinstance(config := getattr(model, "config", None), Settings):
        return {}
    return config.model_dump(mode="json", exclude={*config.outside_identity}, exclude_defaults=True)


def without_defaults(values: Mapping[str, Any], kind: type[Settings]) -> dict[str, Any]:
    """Applies the rule of `settings_of` to a config that was stored whole."""
    defaults = {name: field.default for name, field in kind.model_fields.items()}
    return {name: x for name, x in values.items() if name not in defaults or x != defaults[name]}


def architecture_of(model: Any, example: Any, *, halt: bool, gradients: bool) -> str:
    """Returns a fingerprint of all that a model computes from such an example, but its weights.

    Args:
        model: Any model.
        example: One example. Only its shapes count.
        halt: Whether its rule for halting is used.
        gradients: Whether it is differentiated, so that its own gradient rules count.
    """
    replaced = _replaced_properties(type(example))
    if is_built_in(model) and not replaced:
        return f"{type(model).__name__} {json.dumps(settings_of(model), sort_keys=True)}"

    def run(model: Any, example: Any, step: Any) -> Any:
        def new_tap() -> Tap:
            return Tap(lambda site, x, at: (x, {site: x}), {step_axis(model.sites): step})

        tap = new_tap()
        carry = model.step(model.init(example), example, step, tap)
        output = model.readout(carry, example, tap)
        found: tuple[Any, ...] = output, tap.kept, halt and model.halts(output)
        found += tuple(getattr(example, name) for name in replaced)
        if not isinstance(model, Causal):
            return found
        # Packs and generation take these other routes through it.
        carry = model.focus(step).step(carry, example, step, new_tap())
        return found, model.read(jax.tree.map(lambda x: x[model.scored(example)], carry), Tap())

    return traced(run, model, example, np.int32(0), gradients=gradients)


def declare_built_in(package: str) -> None:
    """Notes the code of a package of models, once all its modules are imported."""
    modules = [module for name, module in sys.modules.items() if name.startswith(f"{package}.")]
    classes = [x for module in modules for x in vars(module).values() if isinstance(x, type)]
    owners = [*modules, *(kind for kind in classes if _package_of(kind) == package)]
    _BUILT_IN[package] = {owner: dict(_code_in(owner)) for owner in owners}


def is_built_in(model: Any) -> bool:
    """Says whether a model runs only our own code, so that its class and settings describe it.

    A subclass does not, nor a model in which a part, a method or a function has been replaced.
    """
    owners = _BUILT_IN.get(_package_of(type(model)), {})

    def has_own_parts(module: Any) -> bool:
        # A variable is callable, and has the attributes of its array, which may be an outline.
        if _is_flax_variable(module):
            return type(module) in owners
        parts = (x for x in vars(module).values() if callable(x) and _package_of(type(x)) != "flax")
        return (
            type(module) in owners
            and (not hasattr(module, "config") or settings_of(module) == settings_of(model))
            and all(map(has_own_parts, parts))
        )

    return (
        type(model) in owners
        and has_own_parts(model)
        and all(dict(_code_in(owner)) == code for owner, code in owners.items())
    )


def descends_from_built_in(model: Any) -> bool:
    """Says whether a model's class is a built-in one, or a subclass of one."""
    return any(_package_of(kind) in _BUILT_IN for kind in type(model).__mro__)


def _replaced_properties(kind: type) -> list[str]:
    """Returns the properties of our data, such as a puzzle's tokens, that a subclass changes."""
    ours = next((base for base in kind.__mro__ if _package_of(base) in _BUILT_IN), object)
    names = (name for name in dir(ours) if isinstance(getattr(ours, name, None), property))
    return [name for name in names if getattr(kind, name) is not getattr(ours, name)]


def _code_in(owner: Any) -> Iterator[tuple[str, Any]]:
    """Yields the functions, properties and classes of a module or a class, by name."""
    for name, x in list(vars(owner).items()):
        # Python and the libraries add special members of their own as they go.
        is_special = name.startswith("__") and name != "__call__"
        if (callable(x) or isinstance(x, property)) and not is_special:
            # IPython's autoreload keeps a function and replaces its code.
            yield name, (x, getattr(x, "__code__", None))


def _is_flax_variable(x: Any) -> bool:
    return any(
        (_package_of(kind), kind.__name__) == ("flax", "Variable") for kind in type(x).__mro__
    )


def _package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]
