"""Control over how Triton compiles and tunes the launches of one example.

Triton compiles a variant for each pattern of arguments that equal 1 or divide by 16, and compiling is most of a
run's time. So most examples run on variants without those facts. An autotuner is made to pick a given config.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import driver
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.jit import JITFunction

from verify.device.patches import all_replaced
from verify.fuzz.inputs.case import Launching

_UNUSABLE_CONFIG = (OutOfResources, CompileTimeAssertionFailure, PTXASError)  # the autotuner passes over these
_MOST_ELEMENTS_A_THREAD = 64
_MOST_INSTRUCTIONS = 2 * 10**10
_MMA_WEIGHT = 300  # a tensor-core instruction costs the CPU device about as much as this many others
_MANY_PROGRAMS = 1000
_GRID_LIMITS = (2**31 - 1, 65535, 65535)


class TooCostly(Exception):
    """The launch would take far longer to compile or run than it is worth; a smaller example shows as much."""


@dataclass
class Steering:
    launching: Launching
    longest: int | None  # the example's largest size, if costly launches are to be refused
    simulated: bool  # on the CPU device
    configs: int = 0  # the most that an autotuner had
    chosen: list[str] = field(default_factory=list)  # the configs that ran

    def applied(self) -> AbstractContextManager[None]:
        launch, tune = JITFunction.run, Autotuner.run
        return all_replaced(
            [
                (JITFunction, "run", lambda kernel, *args, **kwargs: self._launch(launch, kernel, args, kwargs)),
                (Autotuner, "run", lambda tuner, *args, **kwargs: self._tune(tune, tuner, args, kwargs)),
            ]
        )

    def _launch(self, launch: Callable[..., Any], kernel: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        device = driver.active.get_current_device()
        entry = kernel.device_caches[device]
        *caches, bind = entry
        bound: dict[str, Any] = {}

        def steered_bind(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
            arguments, facts, options = bind(*args, **kwargs)
            bound.update(arguments)
            self._refuse_wide_block(kernel, arguments, options)
            if not self.launching.specialised:
                facts = [
                    fact if param.is_constexpr else _forget(fact[0], fact[1], arguments[param.name])
                    for param, fact in zip(kernel.params, facts, strict=True)
                ]
            return arguments, facts, options

        kernel.device_caches[device] = (*caches, steered_bind)
        try:
            if self.simulated and (self.longest or 0) > _MANY_PROGRAMS and not kwargs["warmup"]:
                compiled = launch(kernel, *args, **kwargs | {"warmup": True})
                _refuse_long_launch(compiled, kwargs["grid"](bound) if callable(kwargs["grid"]) else kwargs["grid"])
            return launch(kernel, *args, **kwargs)
        finally:
            kernel.device_caches[device] = entry

    def _refuse_wide_block(self, kernel: Any, arguments: dict[str, Any], options: dict[str, Any]) -> None:
        """A block that grows to hold the whole row has no cap to get past, and takes seconds to compile."""
        if self.longest is None:
            return
        widest = 32 * (options.get("num_warps") or 4) * _MOST_ELEMENTS_A_THREAD
        for param in kernel.params:
            value = arguments[param.name]
            is_block = param.is_constexpr and type(value) is int and value.bit_count() == 1
            if is_block and value > widest and self.longest <= value < 4 * self.longest:
                raise TooCostly(f"{param.name} grows with the row")

    def _tune(self, tune: Callable[..., Any], tuner: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if len(tuner.configs) < 2:
            return tune(tuner, *args, **kwargs)
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        configs = list(tuner.prune_configs(kwargs))
        self.configs = max(self.configs, len(configs))
        first = self.launching.config % len(configs)
        *preferred, last = configs[first:] + configs[:first]
        for config in preferred:
            try:
                return self._run_config(tune, tuner, config, args, kwargs)
            except _UNUSABLE_CONFIG:
                continue
        return self._run_config(tune, tuner, last, args, kwargs)

    def _run_config(
        self, tune: Callable[..., Any], tuner: Any, config: Any, args: tuple, kwargs: dict[str, Any]
    ) -> Any:
        """Run as when the config is already cached, or as the call that benchmarks it and finds it the fastest."""
        bench = tuner._bench

        def bench_chosen(*args: Any, **kwargs: Any) -> list[float]:
            return bench(*args, **kwargs) if kwargs["config"] is config else [float("inf")] * 3

        def run_once(call: Callable[[], None], **_: Any) -> list[float]:
            call()
            return [0.0] * 3

        tuning = {"cache": {}, "cache_results": False, "_bench": bench_chosen, "do_bench": run_once}
        changes = tuning if self.launching.tuning else {"cache": _Always(config)}
        with all_replaced((tuner, name, value) for name, value in changes.items()):
            result = tune(tuner, *args, **kwargs)
        tuner.best_config = config
        self.chosen.append(
            ", ".join(f"{name}={value}" for name, value in {**config.kwargs, "num_warps": config.num_warps}.items())
        )
        return result


class _Always(dict):
    """An autotuner's cache that holds one config under every key."""

    def __init__(self, config: Any) -> None:
        self.config = config

    def __contains__(self, key: object) -> bool:
        return True

    def __missing__(self, key: object) -> Any:
        return self.config


def _forget(kind: Any, fact: Any, value: Any) -> tuple[Any, Any]:
    """An argument's type and specialisation, as for a value that neither equals 1 nor divides by 16."""
    if isinstance(kind, tuple):
        pairs = [_forget(*parts) for parts in zip(kind, fact, value, strict=True)]
        build = getattr(type(kind), "_make", tuple)
        return build(pair[0] for pair in pairs), build(pair[1] for pair in pairs)
    if kind == "constexpr":
        return ("i32", "") if type(value) is int else (kind, fact)
    return kind, "" if fact in ("D", 1) else fact


def _refuse_long_launch(compiled: Any, grid: tuple[int, ...]) -> None:
    programs = 1
    for size, limit in zip(grid, _GRID_LIMITS, strict=False):
        if size > limit:
            return  # the device refuses it at once, and that is a finding
        programs *= size
    if programs > _MANY_PROGRAMS:
        ptx = compiled.asm["ptx"]
        instructions = ptx.count(";") + _MMA_WEIGHT * ptx.count("mma.")
        if programs * compiled.metadata.num_warps * 32 * instructions > _MOST_INSTRUCTIONS:
            raise TooCostly(f"so many programs of {compiled.name} are slow on the CPU device")
