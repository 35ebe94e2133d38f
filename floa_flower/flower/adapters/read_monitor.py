"""Observes how a strategy reads the arrays of single replies."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord
from flwr.common import Parameters
from numpy.typing import NDArray

from floa_flower.flower import patches
from floa_flower.flower.protocol import records


class ReadMonitor:
    """Builds the replies' arrays for one aggregation call, and records who reads them.

    Attributes:
        has_direct_reads: Whether anything read them but Flower's weighted mean of all replies.
        has_late_reads: Whether anything read them after `close`.
    """

    def __init__(self, weights: NDArray, strategy_name: str) -> None:
        self.has_direct_reads = self.has_late_reads = self.is_closed = False
        self._weights, self._strategy_name = weights / weights.sum(), strategy_name
        self._verified_frame: object = None

    def build_record(self, reply_index: int, record: ArrayRecord) -> ArrayRecord:
        """Return a monitored copy of a Message API reply's arrays."""
        monitored = ArrayRecord()
        for name, array in record.items():
            monitored[name] = self._attach(_MonitoredArray, vars(array), reply_index)
        return monitored

    def build_parameters(self, reply_index: int, tensors: Sequence[bytes]) -> Parameters:
        """Return monitored parameters for a classic reply."""
        return self._attach(_MonitoredParameters, {"tensors": list(tensors), "tensor_type": records.STYPE}, reply_index)

    def close(self) -> None:
        """End the aggregation call. Any later read raises ValueError."""
        self.is_closed, self._verified_frame = True, None

    def record_read(self) -> None:
        """Classify a read by the call stack."""
        if self.is_closed:
            self.has_late_reads = True
            self.require_no_late_reads()
        if not self.has_direct_reads:
            frame = patches.find_averaging_frame()
            if frame is None or not (frame is self._verified_frame or self._is_complete(frame)):
                self.has_direct_reads = True
            self._verified_frame = frame

    def require_no_late_reads(self) -> None:
        """Raise ValueError if a retained reply was read, even if a client caught the first error."""
        if self.has_late_reads:
            raise ValueError(
                f"{self._strategy_name} retains the arrays of a single reply and uses them later, "
                "but over the air the server receives only their sum. Use the aggregated arrays instead"
            )

    def _attach(self, kind: type, attributes: Mapping[str, Any], reply_index: int) -> Any:
        instance: Any = object.__new__(kind)
        vars(instance).update(attributes, _monitor=self, _reply_index=reply_index)
        return instance

    def _is_complete(self, frame: Any) -> bool:
        """Return whether Flower is averaging every reply, unmodified and with the weights of the round."""
        totals = np.zeros(len(self._weights))
        for containers, weight in patches.get_averaging_inputs(frame):
            sources = {(vars(item).get("_monitor"), vars(item).get("_reply_index")) for item in containers}
            monitor, reply_index = sources.pop() if len(sources) == 1 else (None, None)
            if monitor is not self:
                return False
            totals[reply_index] += weight
        return bool(totals.any() and np.allclose(totals / totals.sum(), self._weights, rtol=1e-12, atol=0))


def _build_monitored_property(name: str) -> Any:
    def get_value(self: Any) -> Any:
        self._monitor.record_read()
        return vars(self)[name]

    def set_value(self: Any, value: Any) -> None:
        self._monitor.record_read()
        vars(self)[name] = value

    return property(get_value, set_value)


class _MonitoredArray(Array):
    data = _build_monitored_property("data")

    def __reduce_ex__(self, _: Any) -> tuple:
        return Array, (self.dtype, self.shape, self.stype, self.data)

    def __deepcopy__(self, _: dict) -> Array:
        return self if vars(self)["_monitor"].is_closed else Array(*self.__reduce_ex__(0)[1])


class _MonitoredParameters(Parameters):
    tensors = _build_monitored_property("tensors")

    def __reduce_ex__(self, _: Any) -> tuple:
        return Parameters, (list(self.tensors), self.tensor_type)

    def __deepcopy__(self, _: dict) -> Parameters:
        return self if vars(self)["_monitor"].is_closed else Parameters(*self.__reduce_ex__(0)[1])
