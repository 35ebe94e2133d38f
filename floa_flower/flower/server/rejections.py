"""Stops a run that would continue without some or all of its clients."""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence

from floa_flower.flower.protocol.instruction import CONFIG_KEY
from floa_flower.parameters.matching import ArrayMismatchError

MAX_EMPTY_ROUNDS = 2
MAX_INCOMPATIBLE_REPLIES = 1  # One may be an accident.
MAX_INVALID_REPLIES = 9


class NoUsableReplyError(ValueError):
    """No reply is usable, so the run would only return the model unchanged."""


class RejectedClientError(ValueError):
    """The replies of a client keep being rejected, so the result would ignore its data."""


class RejectionTracker:
    """Counts consecutive rounds with no usable reply, and each node's rejections since its last accepted reply."""

    def __init__(self) -> None:
        self._empty_round_count = 0
        self._accepted: set[Hashable] = set()
        self._incompatible: Counter[Hashable] = Counter()
        self._invalid: Counter[Hashable] = Counter()
        self._reasons: dict[Hashable, ValueError] = {}

    @property
    def has_accepted(self) -> bool:
        """Whether any reply has been used."""
        return bool(self._accepted)

    def record_round(
        self,
        accepted: Collection[Hashable],
        rejected: Mapping[Hashable, ValueError],
        faults: Sequence[str],
        has_replies: bool,
    ) -> None:
        """Count one round.

        Args:
            accepted: The nodes whose replies were used.
            rejected: The reason for each node whose reply was not.
            faults: The lines of the round's report.
            has_replies: Whether any node replied without an error.

        Raises:
            NoUsableReplyError: If the first replies are all unusable, or those of three rounds in a row.
        """
        self._accepted.update(accepted)
        self._empty_round_count = 0 if accepted else self._empty_round_count + 1
        if not accepted and CONFIG_KEY in faults[0]:
            raise NoUsableReplyError(
                f"clients refuse the config key {CONFIG_KEY}; add over_the_air_mod, which removes it: {faults[0]}"
            )
        if self._empty_round_count > MAX_EMPTY_ROUNDS or (has_replies and not self._accepted):
            raise NoUsableReplyError(f"no reply was usable in {self._empty_round_count} round(s) in a row; {faults[0]}")
        for node in accepted:
            del self._incompatible[node], self._invalid[node]
        for node, error in rejected.items():
            self._reasons[node] = error
            if isinstance(error, ArrayMismatchError):
                self._incompatible[node] += 1
            elif node not in self._accepted:
                self._invalid[node] += 1
        if self._incompatible.total() > MAX_INCOMPATIBLE_REPLIES:
            self._raise_for(list(self._incompatible))
        self._raise_for([node for node, count in self._invalid.items() if count > MAX_INVALID_REPLIES])

    def finish_run(self, faults: Sequence[str]) -> None:
        """Raise ValueError if no reply was ever usable, or a node's only reply was incompatible."""
        if self._empty_round_count and not self._accepted:
            raise NoUsableReplyError(f"no reply was usable in any round; {'; '.join(faults[:1])}")
        self._raise_for([node for node in self._incompatible if node not in self._accepted])

    def _raise_for(self, nodes: list[Hashable]) -> None:
        if nodes:
            raise RejectedClientError(
                f"the replies of {len(nodes)} node(s) are rejected, and the run would ignore their data; node "
                f"{nodes[0]}: {self._reasons[nodes[0]]}. Fix or remove those clients: the radio adds up updates "
                "entry by entry, so all must train the same model"
            )
