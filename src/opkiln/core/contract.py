"""The contract of an operator: everything about it that is the same on every backend."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from opkiln.core.dtypes import FLOATS
from opkiln.core.errors import OpkilnError, unknown_name
from opkiln.core.samples import Samples
from opkiln.core.signature import Signature
from opkiln.core.tensors import Shape, TensorInfo


class Terms(NamedTuple):
    """What went into each element of a result. The accuracy rule turns it into a bound."""

    size: torch.Tensor | float = 0.0  # the sum of the terms' magnitudes
    number: int = 1  # how many terms there were
    # The part of `size` that was rounded to the tensors' dtype, or a function of that dtype.
    stored: Any = 0.0

    def in_dtype(self, dtype: torch.dtype) -> "Terms":
        return self._replace(stored=self.stored(dtype)) if callable(self.stored) else self


class Case(NamedTuple):
    """Arguments to check an operator on, in the order of its schema."""

    label: str
    arguments: tuple[Any, ...]
    exact: bool = False  # the data is such that no step of any right kernel rounds


@dataclass(frozen=True)
class Workload:
    """A row of `opkiln bench`."""

    device: str  # "cuda", "cpu" or "bang"; an operator with none for "bang" lends the CPU's
    shape: Shape
    dtype: torch.dtype
    arguments: Callable[[Samples, Shape], tuple[Any, ...]]
    note: str = ""
    backward: bool = False
    elements: Callable[[Shape], int] | None = None  # of the largest tensor, if not the shape's
    checking_bytes: int = 96  # for each element: the float64 reference, its bound and temporaries


class Backward(NamedTuple):
    """What a gradient rule is handed."""

    # run(operator, *arguments, spare=None), on the forward call's backend. The result may take the
    # place of `spare`, which is a saved output that the public function does not return.
    run: Callable[..., Any]
    grads: tuple[torch.Tensor, ...]  # one for each output
    saved: tuple[torch.Tensor, ...]
    shapes: tuple[Shape, ...]  # of the input tensors; None for one that is absent
    dtypes: tuple[torch.dtype, ...]
    needed: tuple[bool, ...]  # which input tensors want a gradient
    attributes: tuple[Any, ...]  # the arguments that are not tensors


@dataclass(frozen=True)
class Gradient:
    """`rule` gives a gradient for each input tensor, from operators and views alone."""

    rule: Callable[[Backward], Sequence[torch.Tensor | None]]
    saves_inputs: bool = False  # every input tensor
    saves_outputs: bool | slice = False  # all outputs or some, after any inputs
    # (gradient of the output, *arguments) -> Terms for each input; None: relative error only.
    terms: Callable[..., Sequence[Terms]] | None = None
    # Backends whose bits may differ from run to run, until PyTorch's deterministic flag is set.
    varies_on: tuple[str, ...] = ()
    saves: tuple[str, ...] = ()  # more inputs and outputs to save, by name
    # Set where the forward pass, ours or a peer's, does some of the gradient's work.
    is_timed_with_forward: bool = False
    # (which inputs want a gradient, *options) -> the inputs that the rule then gets as None.
    spares: Callable[..., tuple[str, ...]] | None = None
    # If set, a direct call that is recorded gives one more result: a view of its first input. The
    # rule gets that view's gradient last, and can add it in its own kernel. torch.ops omits it.
    passes_input_on: bool = False

    def saved(self, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return what `saves_inputs` and `saves_outputs` keep; `Operator.saved` adds `saves`."""
        which = self.saves_outputs
        kept = outputs[which] if isinstance(which, slice) else outputs if which else ()
        return inputs + kept if self.saves_inputs else kept


@dataclass(frozen=True)
class Batching:
    """Says that `torch.vmap` may put its batch in front of an operator's leading dimensions."""

    dims: tuple[str, ...] = ()  # the options that count dimensions
    shared: tuple[str, ...] = ()  # tensors that have no leading dimensions, such as a weight
    broadcasts: bool = False  # whether the other tensors broadcast against each other
    least_rank: int = 0  # Below this, one more dimension would change what they mean.


@dataclass(frozen=True, eq=False)
class Operator:
    """`name` is `base` or `base.overload`. Each callable takes the arguments in schema order.

    A `*_grad` operator has only a schema and `infer`: it is checked and timed through autograd,
    against the reference of its forward operator.
    """

    name: str
    schema: str
    # Checks the arguments and describes the outputs. Tensors arrive as TensorInfo, and run-time
    # scalars as a zero of their type, since a plan serves every value.
    infer: Callable[..., TensorInfo | Sequence[TensorInfo]]
    dtypes: tuple[torch.dtype, ...] = FLOATS
    # The operator in plain PyTorch. On float64 it is the oracle; as it stands, the eager peer.
    reference: Callable[..., Any] | None = None
    # One Terms for all outputs, or one for each. None, for all or for one, means an exact result.
    terms: Callable[..., Terms | Sequence[Terms | None]] | None = None
    gradient: Gradient | None = None
    # The public call for these arguments, where it is not the function named `base`.
    public: Callable[..., Any] | None = None
    takes_cpu_scalars: bool = False  # 0-d CPU tensors, beside tensors on another device
    in_place: bool = False  # whether `out=` may be one of the inputs
    # What autocast casts to: "float32" (by default on CUDA only), or "lower" for its 16-bit dtype.
    autocast: str | None = None
    flops_per_element: int = 0  # of the largest tensor; the cost in bytes is each tensor once
    # (backward, *arguments) -> (bytes, flops), or None where the usual cost holds.
    cost: Callable[..., tuple[int, int] | None] | None = None
    cases: Callable[[Samples], Iterable[Case]] | None = None
    workloads: tuple[Workload, ...] = ()
    # Other libraries' versions: module name -> function of (that module, *arguments).
    peers: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    # Tensors that take other dtypes than `dtypes`, by name, as a mask does.
    own_dtypes: Mapping[str, tuple[torch.dtype, ...]] = field(default_factory=dict)
    # What planners and `Gradient.saves` call the results. A single result is "out" by default.
    output_names: tuple[str, ...] = ()
    uses_tensor_cores: bool = False  # whether its arithmetic limit is theirs
    # (*arguments) -> the most scratch that a plan may take, if that is over 1% of the inputs.
    scratch_allowance: Callable[..., int] | None = None
    # PyTorch's own operator. If named, autocast applies on the devices where it does to that.
    autocast_as: str | None = None
    batching: Batching | None = None  # Without it, vmap makes one call for each item.

    base: str = field(init=False)
    overload: str = field(init=False)
    signature: Signature = field(init=False)

    def __post_init__(self) -> None:
        base, _, overload = self.name.partition(".")
        object.__setattr__(self, "base", base)
        object.__setattr__(self, "overload", overload or "default")
        try:
            object.__setattr__(self, "signature", Signature.parse(self.schema))
        except OpkilnError as error:
            raise OpkilnError(f"{self.name}: {error}") from None
        if len(self.signature.returns) == 1 and not self.output_names:
            name = "result" if "out" in self.signature.names else "out"
            object.__setattr__(self, "output_names", (name,))
        self._check_names()

    def _check_names(self) -> None:
        inputs, outputs = self.signature.tensor_names, self.output_names
        if outputs and (len(outputs) != len(self.signature.returns) or set(inputs) & set(outputs)):
            raise OpkilnError(
                f"{self.name}: output_names must give each result of {self.schema!r} a name that "
                f"no input has, got {outputs}"
            )
        for name in self.gradient.saves if self.gradient else ():
            if name not in inputs + outputs:
                raise unknown_name("tensor to save", name, inputs + outputs, self.name)

    @property
    def is_gradient(self) -> bool:
        return self.base.endswith("_grad")

    @property
    def is_private(self) -> bool:
        """A private operator's name starts with an underscore, and no listing shows it."""
        return self.base.startswith("_")

    def saved(self, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """Pick what the gradient rule needs from a call's flattened inputs and its outputs."""
        if self.gradient is None:
            return ()
        kept = self.gradient.saved(inputs, outputs)
        for wanted in self.gradient.saves:
            names = (
                self.output_names if wanted in self.output_names else self.signature.tensor_names
            )
            tensors, at = outputs if wanted in self.output_names else inputs, names.index(wanted)
            kept += tensors[at:] if wanted == names[-1] else tensors[at : at + 1]  # a list is last
        return kept

    def terms_of(self, arguments: Sequence[Any], outputs: int) -> Sequence[Terms | None]:
        """Return the terms of each of the call's outputs; None stands for an exact one."""
        terms = self.terms(*arguments) if self.terms else None
        return [terms] * outputs if terms is None or isinstance(terms, Terms) else terms

    def __repr__(self) -> str:
        return f"Operator({self.name})"
