"""Where the windows of a convolution or a pooling lie."""

from dataclasses import dataclass

from conformance.spec.base import Shape

Padding = tuple[tuple[int, int], ...]  # cells before and after, per axis


@dataclass(frozen=True)
class Windows:
    size: Shape
    kernel: Shape
    stride: int
    padding: Padding
    dilation: int = 1
    ceil_mode: bool = False

    @property
    def counts(self) -> Shape:
        """The number of windows along each axis."""
        return tuple(map(self._count, self.size, self.kernel, self.padding))

    def _count(self, size: int, kernel: int, padding: tuple[int, int]) -> int:
        room = size + sum(padding) - _span(kernel, self.dilation)
        whole = room // self.stride + 1
        # Ceil mode adds a partial window, unless that would start beyond the input.
        partial = self.ceil_mode and room % self.stride > 0 and whole * self.stride < padding[0] + size
        return whole + partial


def same_padding(size: Shape, kernel: Shape, stride: int, dilation: int) -> Padding:
    """The cells that "same" adds before and after each axis. An odd cell goes after."""
    last_starts = [(n - 1) // stride * stride for n in size]
    totals = [
        max(start + _span(k, dilation) - n, 0) for start, k, n in zip(last_starts, kernel, size, strict=True)
    ]
    return tuple((total // 2, total - total // 2) for total in totals)


def _span(kernel: int, dilation: int) -> int:
    return dilation * (kernel - 1) + 1
