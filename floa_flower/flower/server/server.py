"""The owner of a run's state under Flower. It prepares each round, and passes its replies to `run_round`."""

import secrets
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from logging import INFO, WARNING
from typing import Any

import numpy as np
from flwr.common import log

from floa_flower.flower.protocol import wire
from floa_flower.flower.protocol.instruction import Instruction, describe_encoder
from floa_flower.flower.protocol.records import SerializedModel, parse_model
from floa_flower.flower.server.node_registry import NodeRegistry
from floa_flower.flower.server.rejections import RejectionTracker
from floa_flower.flower.server.replies import Reply, identify_replies
from floa_flower.flower.server.report import Report
from floa_flower.flower.server.updates import parse_replies
from floa_flower.parameters import Model
from floa_flower.parameters.classification import TensorClassification, classify_tensors
from floa_flower.parameters.layout import Layout
from floa_flower.radio import Memory, Scheme
from floa_flower.radio.feedback import Feedback
from floa_flower.radio.payload import NotFiniteError
from floa_flower.rounds.attackers import (
    LABELS_CONFIG_KEY,
    TABLE_KEY,
    choose_attackers,
    find_attackers,
    require_label_confirmation,
)
from floa_flower.rounds.computing import require_workload
from floa_flower.rounds.downlink import AnalogDownlink
from floa_flower.rounds.network import Network, open_namespace, schedule_devices
from floa_flower.rounds.participation import Attendance
from floa_flower.rounds.privacy import plan_rounds
from floa_flower.rounds.reconstruction import DecodedAggregate
from floa_flower.rounds.round import run_round
from floa_flower.rounds.selection import Schedule
from floa_flower.validation import require_number

NO_DEVICE_RECEIVED = (
    "no device was received in any round, so the model never changed. Lower the scheme's cutoff, or raise the link's "
    "power or gain. With selection or deadline_s, check that they leave a device with a positive weight"
)


@dataclass(frozen=True)
class Settings:
    """The arguments of `OverTheAir`, which documents them, the `ties` of `classify_tensors`, and the round's roles."""

    scheme: Scheme
    seed: int
    bypass: Collection[str | int] | None
    optimize_bypassing: bool | None
    check_linearity: bool = True
    step_schedule: Callable[[int], float] | None = None
    differences: bool | None = None
    weighting: str = "examples"
    max_examples: float = 1e8
    readdress: bool = True
    frozen: Collection[str | int] = ()
    ties: Mapping[str, str] | None = None
    network: Network = field(default_factory=Network)

    @property
    def is_exact(self) -> bool:
        """Whether the strategy receives the exact mean of the replies."""
        return self.network.is_exact(self.scheme)


class Server:
    """The state of one run.

    Attributes:
        memory: The radio's memory on the server, and that of the devices for which the server encodes.
        stateful_device_ids: The devices that store encoder memory themselves.
        roles: The classification of the tensors in the last round, under the replies' names.
        round_number: The round that was begun last, or 0.
        layout: That of the same round.
        report: The round that was finished last.
        label_configs: Under an attack on labels, the entry to add to each node's config in the round that was begun.
    """

    def __init__(self, settings: Settings, registry: NodeRegistry) -> None:
        self.label_configs: dict[Any, dict[str, bool]] = {}
        self.memory = Memory()
        self.stateful_device_ids: set[int] = set()
        self.roles = TensorClassification()
        self.round_number = 0
        self.report = Report()
        self._settings, self._registry, self._rejections = settings, registry, RejectionTracker()
        self._run_id = secrets.token_hex(4)
        self._entry_count: int | None = None
        self._has_received = self._was_silenced = False
        self._logged: set[str] = set()
        self._schedule: Schedule | None = None

    def log_once(self, level: int, message: str) -> None:
        """Log `message`, unless this run has logged it."""
        if message not in self._logged:
            self._logged.add(message)
            log(level, "%s", message)

    def select_nodes(self, nodes: Sequence[Any], count: int, round_number: int) -> list[Any]:
        """Return the nodes that the network's selector chooses to train."""
        settings = self._settings
        self._registry.register_nodes({}, nodes)
        by_device = {self._registry.device_ids[node]: node for node in nodes}
        arguments = list(by_device), count, settings.seed, round_number, self.memory
        self._schedule = schedule_devices(settings.network.selection, settings.scheme, *arguments)
        return [by_device[device_id] for device_id in self._schedule.device_ids]

    def choose_attackers(self, nodes: Sequence[Any]) -> None:
        """Choose the attackers among those of the connected `nodes` that are new."""
        attack = self._settings.network.attack
        assert attack
        self._registry.register_nodes({}, nodes)
        device_ids = sorted({self._registry.device_ids[node] for node in nodes})
        self.memory = choose_attackers(attack, self._settings.seed, device_ids, self.memory)

    def begin_round(
        self, round_number: int, sent: Mapping[Any, SerializedModel], round_count: int | None
    ) -> Instruction:
        """Classify the models that are `sent` to each node, and return the instruction for the devices."""
        settings = self._settings
        distinct = {tuple(map(id, tensors.values())): tensors for tensors in sent.values()}
        models = {key: parse_model(tensors) for key, tensors in distinct.items()}
        outgoing = list(models.values()) or [{}]
        if sent and not outgoing[0]:
            raise ValueError("the strategy sent no arrays, so there is no update for the radio to carry")
        # Replies may rename the model or return a subset, so `bypass` and `frozen` apply only until one is used.
        is_first = sent and not self._rejections.has_accepted
        bypass, frozen = (settings.bypass or (), settings.frozen) if is_first else ((), ())
        differences = bool(settings.differences)
        roles = classify_tensors(outgoing, bypass, differences, self.roles, frozen=frozen, ties=settings.ties)
        if roles.ambiguous and settings.bypass is None and not settings.is_exact:
            raise ValueError(
                f"the model's arrays have no names, and the positive vectors {roles.ambiguous} may be normalization "
                "variances, which noise would corrupt. Pass the indexes of all means and variances to OverTheAir "
                "as bypass=[...], or bypass=[] if there are none"
            )
        self.round_number, self.report, self.layout = round_number, Report(), Layout(outgoing[0], roles)
        self._sent: dict[Hashable, Model] = {node: models[tuple(map(id, t.values()))] for node, t in sent.items()}
        self._noisy_copies: dict[Hashable, Model] = {}
        if self._schedule and self._schedule.candidates.round.number != round_number:
            self._schedule = None
        selected_ids = set(self._schedule.device_ids if self._schedule else ())
        if settings.network.has_policy and not selected_ids.issuperset(map(self._registry.device_ids.get, sent)):
            raise ValueError(
                f"selection={type(settings.network.selection).__name__} has no effect: the strategy chooses its nodes "
                "itself. Sample them once per round with Flower's sample_nodes or client manager, or remove selection"
            )
        privacy = settings.network.privacy
        privacy = privacy and plan_rounds(privacy, round_count, round_number, self.memory)
        self._network = replace(settings.network, privacy=privacy)
        if (attack := settings.network.attack) and attack.changes_labels:
            self._registry.register_nodes({}, list(sent))
            flags = find_attackers([self._registry.device_ids[node] for node in sent], self.memory)
            self.label_configs = {n: {LABELS_CONFIG_KEY: flag} for n, flag in zip(sent, flags.tolist(), strict=True)}
        encoder = {} if attack else describe_encoder(settings.scheme.encoder)  # An attack precedes the encoder.
        instruction = Instruction(
            settings.seed, round_number, encoder, roles, self._run_id, "", sorted(self.memory.devices)
        )
        return instruction.add_feedback(Feedback.from_memory(self.memory.server))

    def draw_noisy_copies(self) -> dict[Any, Model]:
        """Return the model that each node receives over an analog downlink, or nothing if they are exact."""
        settings = self._settings
        if isinstance(downlink := settings.network.downlink, AnalogDownlink) and settings.scheme.link.noise_mw:
            self._registry.register_nodes({}, list(self._sent))
            for node, model in self._sent.items():
                device_ids = [self._registry.device_ids[node]]
                round = open_namespace("downlink", settings.seed, self.round_number, device_ids, self.memory)
                self._noisy_copies[node] = downlink.receive(settings.scheme.link, round, self.layout, model)
        return self._noisy_copies

    def finish_round(
        self, replies: Sequence[Reply], errors: Mapping[Any, str], stale_replies: Sequence[str]
    ) -> tuple[DecodedAggregate | None, list[Reply], np.ndarray]:
        """Send the usable replies over the air.

        Args:
            replies: This round's replies.
            errors: The reason for each node that failed.
            stale_replies: A line for each reply to an earlier round.

        Returns:
            The decoded mean under the replies' names, or None if no device was received; the replies that were used;
            and their weights.

        Raises:
            ValueError: If rejections show that the run should stop.
        """
        settings, scheme = self._settings, self._settings.scheme
        identified, rejected = identify_replies(replies, self._sent, errors, self._registry)
        sent = {device: (self._noisy_copies or self._sent)[reply.node] for device, reply in identified.items()}
        parsed = parse_replies(identified, self._validate_reply, sent, self.layout, self.roles)
        if parsed.updates:
            self._reset_memory_on_resize(parsed.layout.entry_count)
        starts = parsed.starts
        # An update is from the noisy copy, and applies to the clean model.
        if self._noisy_copies and not settings.differences:
            starts = {device: self._sent[identified[device].node] for device in starts}
        result = run_round(
            scheme.scale_vote_step(settings.step_schedule(self.round_number)) if settings.step_schedule else scheme,
            parsed.layout,
            list(parsed.updates),
            list(parsed.updates.values()),
            [1 if settings.weighting == "equal" else identified[device].weight for device in parsed.updates],
            seed=settings.seed,
            round_number=self.round_number,
            memory=self.memory,
            starts=starts,
            network=self._network,
            attendance=self._describe_attendance(identified),
        )
        self.memory = result.memory
        for device in result.device_ids:
            self._track_device_memory(device, identified[device].header)
        rejected |= {identified[device].node: error for device, error in (parsed.rejected | result.rejected).items()}
        accepted = [identified[device] for device in result.device_ids]
        reasons: dict[Hashable, object] = {**errors, **rejected}
        if not result.radio:
            reasons, accepted = reasons | {reply.node: "it claims no examples" for reply in accepted}, []
        accepted_nodes = {reply.node for reply in accepted}
        self.report = Report(
            device_ids=result.device_ids if accepted else [],
            radio=result.radio,
            faults=[*self._format_faults(accepted_nodes, reasons, errors), *stale_replies],
            errors=[f"node {node}: {errors[node]}" for node in self._sent if node in errors],
            any_not_finite=any(isinstance(error, NotFiniteError) for error in rejected.values()),
            cost=result.cost,
            attacker_ids=result.attacker_ids if accepted else [],
            epsilon=result.epsilon,
        )
        for line in self.report.faults:
            log(WARNING, "Round %d rejects %s", self.round_number, line)
        if self._sent:
            invited = {node: error for node, error in rejected.items() if node in self._sent}
            self._rejections.record_round(accepted_nodes, invited, self.report.faults, has_replies=bool(replies))
        if result.radio:
            self.roles = parsed.layout.roles.rename({name: new for name, (new, _) in parsed.reply_names.items()})
            self.log_once(INFO, f"Arrays that bypass the radio: {', '.join(self.roles.bypassing) or 'none'}")
            if self.roles.frozen:
                self.log_once(INFO, f"{len(self.roles.frozen)} frozen arrays are not sent")
            for device in np.array(result.device_ids)[result.radio.blocked]:
                self.log_once(WARNING, f"Device {device} is blocked: its gain is too low, so it does not transmit")
            self._has_received |= bool(result.radio.active.any())
            self._was_silenced |= result.radio.is_silenced
        return result.decoded and result.decoded.rename(parsed.reply_names), accepted, result.weights

    def finish_run(self) -> None:
        """Raise ValueError if the run ignored a client, or never received a device."""
        self._rejections.finish_run(self.report.faults)
        if self._was_silenced and not self._has_received:
            raise ValueError(NO_DEVICE_RECEIVED)

    def _describe_attendance(self, replies: Mapping[int, Reply]) -> Attendance:
        device_ids = {node: self._registry.device_ids[node] for node in self._sent if node in self._registry.device_ids}
        stateful_ids = {
            k for k, reply in replies.items() if reply.header and reply.header.memory_flags & wire.HAS_MEMORY
        }
        silent_ids = set(device_ids.values()) - replies.keys()  # Each knows whether it had encoded.
        return Attendance(
            schedule=self._schedule,
            listener_ids=list(device_ids.values()),
            metrics={device: reply.metrics for device, reply in replies.items()},
            stateful_ids=frozenset(stateful_ids | self.stateful_device_ids),
            lost_ids=frozenset(stateful_ids | (silent_ids & self.stateful_device_ids)),
        )

    def _validate_reply(self, reply: Reply) -> None:
        reply.validate(self.round_number)
        if self._settings.network.computing:
            require_workload(reply.metrics)
        if config := self.label_configs.get(reply.node):
            require_label_confirmation(config[LABELS_CONFIG_KEY], reply.metrics)
        if self._settings.weighting == "examples":
            require_number("its number of examples", reply.weight, at_least=0, at_most=self._settings.max_examples)

    def _reset_memory_on_resize(self, entry_count: int) -> None:
        if self._entry_count not in (None, entry_count) and (self.memory.flatten() or self.stateful_device_ids):
            log(
                WARNING,
                "Updates have changed from %d to %d entries, so memory is reset",
                self._entry_count,
                entry_count,
            )
            # Who attacks, and what each device has spent of its privacy, do not depend on the model.
            kept = {k: v for k, v in self.memory.server.items() if k.startswith((TABLE_KEY, "privacy/"))}
            self.memory, self.stateful_device_ids = Memory(kept), set()
        self._entry_count = entry_count

    def _track_device_memory(self, device_id: int, header: wire.Header | None) -> None:
        flags = header.memory_flags if header else 0
        if device_id in self.stateful_device_ids and not flags & wire.HAD_MEMORY:
            log(WARNING, "Device %d has lost its encoder's memory, as after a restart, and starts with none", device_id)
        (self.stateful_device_ids.add if flags & wire.HAS_MEMORY else self.stateful_device_ids.discard)(device_id)

    def _format_faults(
        self, accepted_nodes: Collection[Hashable], reasons: Mapping[Hashable, object], errors: Mapping[Any, str]
    ) -> list[str]:
        # An error may name no client, or come from the SuperLink on behalf of one that has disconnected.
        default = next(
            (f"no reply ({reason})" for node, reason in errors.items() if node not in self._sent), "no reply"
        )
        nodes = [node for node in self._sent if node not in accepted_nodes]
        nodes += [node for node in reasons if node not in self._sent and node not in errors]
        return [f"node {node}: {reasons.get(node, default)}" for node in nodes]
