"""What the module classes share: their options and parameters, pickling, and fx."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.fx import Proxy
from torch.fx.node import map_aggregate

from .._ops import schema
from .._ops.options import OPTIONS, WITH_WEIGHTS, check_combination, check_option
from .._ops.packed import PackedWeight

Device = torch.device | str | int | None

_module_call = nn.Module.__call__  # fx patches it while it traces


class FusedModule(nn.Module):
    """Comes before the torch.nn class among a class's bases."""

    _options: tuple[str, ...] = ()  # the keys of OPTIONS that the class takes
    _settings: tuple[str, ...] = ()  # the attributes that `_digest` reads
    # What `_adopt` and `_digest` derive from the public attributes. A pickle leaves them out.
    _derived: tuple[str, ...] = ("_added_flags", "_flags", "_weight_names")
    hidden_size: int

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if cls.__module__.startswith(f"{__package__}.") and "__init__" in vars(cls):
            cls._options = tuple(cls.__init__.__kwdefaults__ or ())

    def _cell(self) -> int:
        """Its number in csrc/cells/cells.h."""
        raise NotImplementedError

    def _namesake_flags(self) -> int:
        """The ops' flags that torch.nn's own arguments set."""
        raise NotImplementedError

    def _build(self, build_namesake: Callable[[], None], **options: Any) -> None:
        """Runs torch.nn's constructor, holding back its initialisation until every parameter exists."""
        options = {name: check_option(name, value) for name, value in options.items()}
        self.__dict__["reset_parameters"] = lambda: None
        build_namesake()
        del self.__dict__["reset_parameters"]
        self.__dict__.update(options)
        flags = self._namesake_flags() | sum(OPTIONS[name].flag for name, value in options.items() if value)
        check_combination(self._cell(), flags)
        self._add_parameters(flags)
        self._adopt()
        self.reset_parameters()

    def _add_parameters(self, flags: int) -> None:
        """Those that torch.nn's constructor left out, or gave another cell's shape."""
        present = dict(self.named_parameters(recurse=False))
        outputs = getattr(self, "proj_size", 0) or self.hidden_size
        sizes = schema.Sizes(self.input_size, outputs, self.hidden_size)  # type: ignore[arg-type]
        flags &= ~(0 if self.bias else schema.BIAS)
        like = next(iter(present.values()))
        for name, shape in schema.weight_shapes(
            self._cell(), flags, getattr(self, "num_layers", 1), sizes
        ).items():
            if name not in present or present[name].shape != shape:
                # Neutral values, since a subclass's reset_parameters may know only torch.nn's names.
                self.register_parameter(name, nn.Parameter(like.new_full(shape, float("ln_gain_" in name))))

    def _adopt(self) -> None:
        """Derives what is private. An option with weights goes by them: a subclass may reuse its name."""
        suffix = schema.suffixes(self._namesake_flags(), 0)[0]
        optional = [weight for weight in schema.CELLS[self._cell()].weights if weight.option & WITH_WEIGHTS]
        self._added_flags = sum({weight.option for weight in optional if hasattr(self, weight.stem + suffix)})
        self._digest()

    def _digest(self) -> None:
        """So that a call reads few attributes."""
        flags = self._namesake_flags() | self._added_flags
        self._weight_names = schema.weight_names(self._cell(), flags, getattr(self, "num_layers", 1))
        self._flags = flags

    def __setattr__(self, name: str, value: Any) -> None:
        is_built = "_flags" in self.__dict__
        if is_built and name in self._options:
            if not OPTIONS[name].adds_weights:
                value = check_option(name, value)
            elif (
                type(self).__module__ == "fused_rnn"
                and isinstance(value, bool)
                and value != self._option(name)
            ):
                raise ValueError(f"{name} is fixed at construction, since it brings parameters")
        super().__setattr__(name, value)
        if is_built and name in self._settings:
            self._digest()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in self._derived}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name not in self._derived})
        self._adopt()

    def _option(self, name: str) -> Any:
        return (
            bool(self._added_flags & OPTIONS[name].flag)
            if OPTIONS[name].adds_weights
            else getattr(self, name)
        )

    def _changed_options(self) -> dict[str, Any]:
        changed = {
            name: value for name in self._options if (value := self._option(name)) != OPTIONS[name].default
        }
        is_quantized = isinstance(vars(self).get(self._weight_names[0]), PackedWeight)
        return changed | {"quantized": True} if is_quantized else changed

    def _lacking_in_torch(self) -> list[str]:
        lacking = [
            name for name in self._changed_options() if name not in OPTIONS or OPTIONS[name].changes_results
        ]
        return lacking if lacking or isinstance(self, _NAMESAKES) else ["its cell"]

    def reset_parameters(self) -> None:
        bound = 1.0 / math.sqrt(self.hidden_size) if self.hidden_size > 0 else 0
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
        if lacking := self._lacking_in_torch():
            raise RuntimeError(
                f"torch.jit.script cannot compile a {type(self).__name__} with {', '.join(lacking)}: "
                "a scripted module runs torch's own kernels, which lack them. Use torch.export instead."
            )
        return self  # another module would take this one's place in the user's eager model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # fx traces into every class from outside torch.nn, so the module makes itself a leaf. Doing that
        # in `forward` would run its hooks twice.
        if nn.Module.__call__ is not _module_call and (tracer := _fx_tracer(args, kwargs)):
            return tracer.create_proxy("call_module", tracer.path_of_module(self), args, kwargs)
        return super().__call__(*args, **kwargs)


_NAMESAKES = (nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell, nn.RNNCell)


def _fx_tracer(*arguments: Any) -> Any:
    leaves: list[Any] = []
    map_aggregate(arguments, leaves.append)
    return next((leaf.tracer for leaf in leaves if isinstance(leaf, Proxy)), None)
