"""What a launch on the CPU device can raise."""

from dataclasses import dataclass


@dataclass(eq=False)
class DeviceFault(RuntimeError):
    """The kernel did something wrong.

    `kind` is a kind of finding: `out-of-bounds`, `misaligned`, `race`, `launch-refused`, or `exception` for a
    failed `device_assert` or an endless loop. `element` counts from the start of the tensor passed as `argument`.
    """

    kind: str
    message: str
    kernel: str = ""
    file: str = ""
    line: int = 0
    argument: str = ""
    element: int | None = None

    def __str__(self) -> str:
        return self.message

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.kind, self.message, self.kernel, self.file, self.line, self.argument, self.element)


class NotModelled(RuntimeError):
    """The kernel needs something that the CPU device does not model, so it is unchecked rather than wrong."""
