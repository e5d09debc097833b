"""What the six module classes share: option parameters, reading weights by name, and fx."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.utils._pytree import tree_leaves

from . import _checks, _native, _schema, _torchscript

Device = torch.device | str | int | None

_own_parameters = _native._C.own_parameters
_module_call = nn.Module._wrapped_call_impl  # fx patches __call__ while it traces

# The options that torch.nn lacks, and the values at which a class is its namesake.
DEFAULTS = {
    "peephole": False,
    "reset_after": True,
    "layer_norm": False,
    "recurrent_dropout": 0.0,
    "zoneout": 0.0,
    "recompute": False,
}
_PARAMETER_FLAGS = {"peephole": _schema.PEEPHOLES, "layer_norm": _schema.LAYER_NORM}


def check_option(name: str, value: Any) -> bool | float:
    check = _checks.check_switch if isinstance(DEFAULTS[name], bool) else _checks.check_rate
    return check(name, value)


class FusedModule(nn.Module):
    """Comes before the torch.nn class among a class's bases."""

    _options: tuple[str, ...] = ()  # the keys of DEFAULTS that the class takes
    _is_ordinary = True  # no subclass or mixin has changed how it is called or how attributes are found

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        others = [base for base in cls.__mro__ if base not in (FusedModule, nn.Module)]
        cls._is_ordinary = not any("__call__" in vars(base) or "__getattr__" in vars(base) for base in others)

    def _build(self, build_namesake: Callable[[], None], **options: Any) -> None:
        """Runs torch.nn's constructor, holding back its initialisation until every parameter exists."""
        options = {name: check_option(name, value) for name, value in options.items()}
        self.__dict__["reset_parameters"] = lambda: None
        build_namesake()
        del self.__dict__["reset_parameters"]
        self._adopt(**options)
        self.reset_parameters()

    def _adopt(self, **options: Any) -> None:
        """Turns the state of a torch.nn module into that of this class."""
        self.__dict__.update(options)
        flags = self._namesake_flags() | sum(
            flag for name, flag in _PARAMETER_FLAGS.items() if options.get(name)
        )
        cell, layers = self._cell(), getattr(self, "num_layers", 1)
        _checks.check_combination(cell, flags)
        self._flags = flags
        self._weight_names = tuple(_schema.weight_names(cell, flags, layers))

        namesakes = _schema.weight_stems(cell, self._namesake_flags())
        shapes = _schema.weight_shapes(cell, flags, 0, self.hidden_size, 0)  # type: ignore[arg-type]
        for suffix in _schema.name_suffixes(flags, layers):
            for stem, shape in shapes.items():
                if stem not in namesakes:
                    # Neutral values, since a subclass's reset_parameters may know only torch.nn's names.
                    like, value = getattr(self, "weight_ih" + suffix), float("ln_gain_" in stem)
                    self.register_parameter(stem + suffix, nn.Parameter(like.new_full(shape, value)))

    def _cell(self) -> int:
        """The ops' cell kind."""
        raise NotImplementedError

    def _namesake_flags(self) -> int:
        """The ops' flags that torch.nn's own arguments set."""
        raise NotImplementedError

    def _read_weights(self) -> Sequence[Tensor]:
        """The weights as attribute access gives them now, in the ops' order."""
        names = self._weight_names
        # nn.Module.__getattr__ is slow, so parameters that nothing shadows bypass it.
        if (
            self._is_ordinary
            and not is_dynamo_compiling()
            and (found := _own_parameters(self.__dict__, names))
        ):
            return found
        return [getattr(self, name) for name in names]

    def _changed_options(self) -> dict[str, Any]:
        # Those with parameters go by the flags: a subclass may well name a module of its own `layer_norm`.
        fixed = {name: bool(self._flags & flag) for name, flag in _PARAMETER_FLAGS.items()}
        values = {name: fixed[name] if name in fixed else getattr(self, name) for name in self._options}
        return {name: value for name, value in values.items() if value != DEFAULTS[name]}

    def reset_parameters(self) -> None:
        hidden_size: int = self.hidden_size  # type: ignore[assignment]
        bound = 1.0 / math.sqrt(hidden_size) if hidden_size > 0 else 0
        for name, parameter in self.named_parameters():
            if "ln_gain_" in name:
                nn.init.ones_(parameter)
            elif "ln_shift_" in name:
                nn.init.zeros_(parameter)
            else:
                nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        options = "".join(f", {name}={value}" for name, value in self._changed_options().items())
        return super().extra_repr() + options

    def __prepare_scriptable__(self) -> nn.Module:
        _torchscript.refuse_options(self, self._changed_options())
        return self  # another module would take this one's place in the user's eager model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if nn.Module.__call__ is _module_call and self._is_ordinary and self._compiled_call_impl is None:
            return self._call_impl(*args, **kwargs)  # all that nn.Module.__call__ would do, a frame sooner
        # fx traces into every class from outside torch.nn, so the module makes itself a leaf. Doing that
        # in `forward` would run its hooks twice.
        if nn.Module.__call__ is not _module_call and (tracer := _fx_tracer(args, kwargs)):
            return tracer.create_proxy("call_module", tracer.path_of_module(self), args, kwargs)
        return super().__call__(*args, **kwargs)


def _fx_tracer(*arguments: Any) -> Any:
    return next((leaf.tracer for leaf in tree_leaves(arguments) if isinstance(leaf, Proxy)), None)
