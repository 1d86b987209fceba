"""What the losses' modules have in common."""

from collections.abc import Callable, Sequence
from inspect import Parameter, Signature, signature
from typing import Any, ClassVar

import torch
from torch import Tensor

from lattice._checks import read_reduction
from lattice.errors import InputError
from lattice.graphs.graph import Graph
from lattice.graphs.topology import Topology, retaken, weight_parts


class LossModule(torch.nn.Module):
    """Keeps a function's options as attributes, which users may change between calls.

    A subclass names its `function`, and the `checks` that run at once on some of the options.
    `forward` takes the function's parameters that have neither a default nor a check, and the
    constructor takes the rest. Defaults are attributes of the class, so a module that was pickled
    before an option existed has it all the same.
    """

    forward: Callable[..., Tensor]
    _function: ClassVar[Any]
    _option_names: ClassVar[tuple[str, ...]]
    _checks: ClassVar[dict[str, Callable[[Any], Any]]]

    def __init_subclass__(
        cls, function: Callable[..., Any] | None = None, **checks: Callable[[Any], Any]
    ) -> None:
        super().__init_subclass__(**({} if function else checks))
        if function is None:  # A user's subclass inherits everything.
            return
        own, given = Parameter("self", Parameter.POSITIONAL_OR_KEYWORD), signature(function)
        checks["reduction"], every = read_reduction, given.parameters.values()

        def forward(self: LossModule, *args: Any, **named: Any) -> Any:
            return self._call(*args, **named)

        if "forward" not in vars(cls):
            inputs = [p for p in every if p.default is p.empty and p.name not in checks]
            vars(forward)["__signature__"] = given.replace(parameters=[own, *inputs])
            # `torch.compile` limits the traces of each code object, so each class gets its own.
            forward.__code__ = forward.__code__.replace(co_name=f"{cls.__name__}.forward")
            cls.forward = forward
        options = [each for each in every if each.name not in signature(cls.forward).parameters]
        names = tuple(each.name for each in options)
        defaults = {each.name: each.default for each in options if each.default is not each.empty}

        def initialise(self: LossModule, /, *args: Any, **named: Any) -> None:
            if not torch.compiler.is_compiling():  # That cannot follow `bind`.
                signature(cls.__init__).bind(self, *args, **named)
            super(cls, self).__init__()
            for name, value in (defaults | dict(zip(names, args, strict=False)) | named).items():
                setattr(self, name, checks[name](value) if name in checks else value)

        vars(initialise)["__signature__"] = Signature([own, *options])
        cls.__init__ = initialise  # type: ignore[assignment]
        cls._function, cls._option_names, cls._checks = staticmethod(function), names, checks
        for name, default in defaults.items():
            setattr(cls, name, default)

    def __init__(self, *args: Any, **options: Any) -> None:
        """`__init_subclass__` gives each loss its own, with the signature of its options."""
        super().__init__()

    def _call(self, *inputs: Any, **more: Any) -> Tensor:
        options = {name: getattr(self, name) for name in self._option_names}
        loss: Tensor = self._function(*inputs, **more, **options)
        return loss

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Formats 1 and 2 stored the options' names, and a hook that `_moved` turns into None.
        state.pop("_option_names", None)
        hooks = state["_load_state_dict_post_hooks"]
        for key in [key for key, hook in hooks.items() if hook is None]:
            del hooks[key]
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._option_names)


class OwnsWeights(LossModule):
    """A loss whose first option is a graph or a topology. The parameters of that are its `weights`.

    Reading the option builds it anew, from whatever tensors stand in `weights` at that time.
    """

    _held: Sequence[Tensor] = ()  # What stood in `weights` when the option was given.
    _numbers: Sequence[int]  # For each of the option's `weight_parts`, its place there, or -1.

    def _own(self, owner: Graph | Topology) -> None:
        """One without parameters leaves `weights` alone: it may be computed from them."""
        name = self._option_names[0]
        vars(self)[name] = self._checks[name](owner)
        found = {id(each.parameter): each.parameter for each in weight_parts(owner)}.values()
        # A graph's frozen parameters are no part of the module's state.
        held = [each for each in found if isinstance(each, torch.nn.Parameter)]
        if held := [each for each in held if each.requires_grad or isinstance(owner, Topology)]:
            self.weights, self._held = torch.nn.ParameterList(held), held
        self._number_parts()

    def _number_parts(self) -> None:
        places = {id(each): at for at, each in enumerate(self._held)}
        parts = weight_parts(vars(self)[self._option_names[0]])
        self._numbers = [places.get(id(each.parameter), -1) for each in parts]

    def _rebuilt(self) -> Any:
        """The graph or topology, built from the module's `weights` as they are now."""
        owner = self.__dict__[self._option_names[0]]
        if not self._numbers:
            return owner
        now = []
        for at, part in zip(self._numbers, weight_parts(owner), strict=True):
            now.append(part.present() if at < 0 else self.weights[at])
            if now[-1] is part.parameter and part.present() is not part.parameter:
                raise InputError(
                    f"the model has replaced the parameter that is this loss's weights[{at}]: "
                    f"give the loss a new `{self._option_names[0]}`"
                )
        return retaken(owner, now)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._number_parts()
