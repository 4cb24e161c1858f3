"""What a step costs on a device that the node has to itself. Unlike a step profile, it holds beyond measured sizes."""

from dataclasses import dataclass, replace

_SMOOTHING = 0.05
_MUCH_FASTER = 0.7  # than a first step, which warms caches up


@dataclass(frozen=True)
class StepCost:
    fixed_s: float = 0
    """For reading the weights."""
    unit_s: float = 0
    """For each row, token or stream."""
    largest: int = 0
    """The largest step that was measured."""
    context: float = 0
    """The tokens that a stream attends to, if it costs `unit_s`."""
    context_s: float = 0
    """What each of those is estimated to add."""

    def seconds(self, size: float) -> float:
        return self.fixed_s + size * self.unit_s

    def with_context(self, context: float) -> "StepCost":
        """For streams of another length. The estimate may be too high, so it never explains more than they cost."""
        token_s = min(self.context_s, self.unit_s / max(1, self.context))
        return replace(self, unit_s=self.unit_s + token_s * (context - self.context), context=context)


class CostMeter:
    """Fits a line through the first size that it is given, which should be the smallest, and the recent steps.

    Steady traffic does not show what context costs, so KV is taken to be read as fast as the weights are. The line is
    fitted to the rest of each step, and so makes up for that estimate's error at the present context.
    """

    def __init__(self) -> None:
        self.kv_token_share = 0.0
        """The size of a token's KV, as a share of the weights."""
        self.clear()

    def clear(self) -> None:
        self._least: int | None = None
        self._least_s = self._unit_s = self._context = self._weight = 0.0
        self._largest = 0

    def record(self, size: int, elapsed_s: float, context: float = 0) -> None:
        self._largest = max(self._largest, size)
        kv_share = self.kv_token_share * size * context
        if self._least is None:
            self._least, self._least_s = size, elapsed_s / (1 + kv_share)
        elif size == self._least:
            least_s = elapsed_s / (1 + kv_share)
            share = 1 if least_s < _MUCH_FASTER * self._least_s else _SMOOTHING
            self._least_s += share * (least_s - self._least_s)
        elif (extra := size - self._least) > 0:
            weight = extra**2  # a step that is hardly larger shows more noise than slope
            self._weight = min(self._weight + weight, (self._largest - self._least) ** 2 / _SMOOTHING)
            unit_s = (elapsed_s - self._least_s * (1 + kv_share)) / extra
            self._unit_s += weight / self._weight * (unit_s - self._unit_s)
            self._context += weight / self._weight * (context - self._context)

    @property
    def cost(self) -> StepCost:
        fixed_s = max(0, self._least_s - max(0, self._unit_s) * (self._least or 0))
        context_s = self.kv_token_share * self._least_s
        unit_s = max(0, self._unit_s + context_s * self._context)
        return StepCost(fixed_s, unit_s, self._largest, self._context, context_s)
