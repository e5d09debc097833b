"""What LSTM, GRU and RNN share: `forward`, and obeying whatever has been assigned or overridden."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._export.standard import why_no_kernels
from .._ops import axes, schema
from .._ops.frontend import Lengths, State, join_state, run_layers, split_state
from .._ops.noise import Noise
from .._ops.schema import BATCH_FIRST, RETURN_STATES
from .._routes.router import run
from .._scan.layers import run_with_activations
from .._torch import FlatWeights
from .base import FusedModule
from .private import PrivateEngine

_STOCK_PERMUTATIONS = (nn.RNNBase.permute_hidden, nn.LSTM.permute_hidden)
_CHECKS = (
    "check_forward_args",
    "check_input",
    "check_hidden_size",
    "get_expected_hidden_size",
    "get_expected_cell_size",
)


class FusedLayer(FusedModule, FlatWeights):
    _settings = (
        *("num_layers", "bias", "bidirectional", "proj_size", "dropout", FlatWeights.LIST_OF_NAMES),
        *("recurrent_dropout", "zoneout", "recompute", "reset_after"),
    )
    _derived = (
        *FusedModule._derived,
        "_has_rates",
        "_has_zoneout",
        "_has_options",
        *FlatWeights.OWN_ATTRIBUTES,
    )
    _has_overrides = False  # a subclass has its own checks, or a setting as a property
    recurrent_dropout: float
    zoneout: float
    recompute: bool

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        others = [base for base in cls.__mro__ if not base.__module__.startswith("torch.")]
        cls._has_overrides = any(name in vars(base) for base in others for name in (*_CHECKS, *cls._settings))

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: State | None = None,
        *,
        lengths: Lengths | None = None,
        reset: Tensor | None = None,
        mask: Tensor | None = None,
        return_states: bool = False,
    ) -> tuple[Any, ...]:
        """Returns `output, state` as torch.nn does.

        Args:
            lengths: (B,) integers from 0 to T. The output is zero past a row's length, and the final
                state is the one at its last step.
            reset: (T, B), or (B, T) with `batch_first`. True zeroes that row's state before that step.
            mask: shaped like `reset`. Where it is False the state is carried on, and the output is zero.
            return_states: also return the state after every step, with a leading time axis.
        """
        runner: Any = run_layers
        if self._has_overrides or self._permutes():
            self._digest()
            runner = self._run_through_overrides
        flags = (
            self._flags | (BATCH_FIRST if self.batch_first else 0) | (RETURN_STATES if return_states else 0)
        )
        noise = None
        if self._has_rates and (self.training or self._has_zoneout):  # Dynamo would make each rate a symbol
            noise = Noise(self.training, self.dropout, self.recurrent_dropout, self.zoneout)
        engine: Any = run if self._activations is None else partial(run_with_activations, self._activations)
        weights = self._read_weights()
        if self._opacus_hooks:
            engine = PrivateEngine(self, engine, input, weights)
        return runner(engine, self._cell(), flags, weights, input, hx, lengths, reset, mask, noise)

    def _permutes(self) -> bool:
        return type(self).permute_hidden not in _STOCK_PERMUTATIONS or "permute_hidden" in self.__dict__

    def _run_through_overrides(
        self, engine: Any, cell: int, flags: int, weights: Any, input: Any, hx: Any, *rest: Any
    ) -> tuple[Any, ...]:
        """Calls the checks and permute_hidden with what torch.nn gives them."""
        is_packed = isinstance(input, PackedSequence)
        data, batch_sizes, order, inverse = input if is_packed else (input, None, None, None)
        unbatched = not is_packed and data.dim() == 2

        def each(change: Any, state: Any) -> Any:
            return join_state([change(part, unbatched, False) for part in split_state(state, cell)])

        if is_packed or data.dim() in (2, 3):
            seen = data.unsqueeze(0 if self.batch_first else 1) if unbatched else data
            if hx is None:
                count, batch, width = nn.RNNBase.get_expected_hidden_size(self, seen, batch_sizes)
                widths = [width, self.hidden_size][: schema.CELLS[cell].states]
                self.check_forward_args(
                    seen, join_state([data.new_zeros(count, batch, w) for w in widths]), batch_sizes
                )
            else:
                hx = each(axes.to_time_major, hx)
                self.check_forward_args(seen, hx, batch_sizes)
                hx = each(axes.from_time_major, self.permute_hidden(hx, order))
        in_order = PackedSequence(data, batch_sizes) if is_packed else data
        output, state, *histories = run_layers(engine, cell, flags, weights, in_order, hx, *rest)
        if is_packed:
            output = PackedSequence(output.data, batch_sizes, order, inverse)
        return output, self.permute_hidden(state, inverse), *histories

    def _namesake_flags(self) -> int:
        return (
            (schema.BIAS if self.bias else 0)
            | (schema.BIDIRECTIONAL if self.bidirectional else 0)
            | (schema.PROJECTION if self.proj_size else 0)
        )

    def _add_parameters(self, flags: int) -> None:
        super()._add_parameters(flags)
        self._list_weights(self._names_by_direction(flags))

    def _names_by_direction(self, flags: int) -> list[list[str]]:
        weights = schema.weights_of(self._cell(), flags)
        suffixes = [suffix for layer in range(self.num_layers) for suffix in schema.suffixes(flags, layer)]
        return [[weight.stem + suffix for weight in weights] for suffix in suffixes]

    def _adopt(self) -> None:
        self._take_over_list(self._names_by_direction(self._namesake_flags()))
        super()._adopt()

    def _digest(self) -> None:
        super()._digest()
        self._flags |= schema.RECOMPUTE if self.recompute else 0
        if len(listed := getattr(self, self.LIST_OF_NAMES)) == len(self._weight_names):
            self._weight_names = listed  # the very list, so that an edit of it is seen
        self._has_zoneout = self.zoneout != 0
        self._has_rates = any([self.dropout, self.recurrent_dropout, self.zoneout])
        self._has_options = bool(self._lacking_in_torch())

    def flatten_parameters(self) -> None:
        """Does nothing where our kernels run: they read the weights where they lie."""
        weights = self._list_of_weights()
        are_cudnn_s = all(isinstance(w, nn.Parameter) and w.is_cuda for w in weights) and not getattr(
            self, "_has_options", True
        )
        if are_cudnn_s and why_no_kernels(weights[0].device):
            super().flatten_parameters()

    def __prepare_scriptable__(self) -> nn.Module:
        with torch.no_grad():
            self._refresh_list()
        return super().__prepare_scriptable__()
