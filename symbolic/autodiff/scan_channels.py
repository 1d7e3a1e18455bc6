"""A scan as a list of channels, which can be extended, merged and pruned to build a new scan."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import islice

from pytensor.graph import Apply, Variable, ancestors
from pytensor.graph.traversal import walk
from pytensor.scan.op import Scan, ScanInfo

from symbolic.graph.internals import bind_inner_graph
from symbolic.graph.rewriting import NodeMerger


class ChannelKind(Enum):
    """PyTensor's categories of scan inputs, in their order. A *tap* is an offset in time."""

    SEQUENCE = auto()
    MIT_MOT = auto()  # a state that is read and written at several taps, as in a gradient
    MIT_SOT = auto()  # a state that is read at several taps
    SIT_SOT = auto()  # a state that is read at the previous step
    UNTRACED = auto()  # a state of which only the last value is kept
    NIT_SOT = auto()  # an output that no step reads
    NON_SEQUENCE = auto()


OUTPUT_ORDER = [
    ChannelKind.MIT_MOT,
    ChannelKind.MIT_SOT,
    ChannelKind.SIT_SOT,
    ChannelKind.NIT_SOT,
    ChannelKind.UNTRACED,
]


@dataclass(eq=False)
class Channel:
    """One input of a scan, with the inner variables by which a step reads and writes it."""

    kind: ChannelKind
    outer_input: Variable  # for a NIT_SOT, the length of the output
    input_taps: tuple[int, ...]
    output_taps: tuple[int, ...]
    inner_inputs: list[Variable]
    inner_outputs: list[Variable] = field(default_factory=list)


def split_scan(node: Apply) -> tuple[list[Channel], list[Variable]]:
    """Return a channel for each input after `n_steps`, and a list of any `until` condition."""
    info = node.op.info
    mit_mot_taps = zip(info.mit_mot_in_slices, info.mit_mot_out_slices, strict=True)
    layout = [
        *[(ChannelKind.SEQUENCE, (0,), ())] * info.n_seqs,
        *[(ChannelKind.MIT_MOT, *taps) for taps in mit_mot_taps],
        *[(ChannelKind.MIT_SOT, taps, (0,)) for taps in info.mit_sot_in_slices],
        *[(ChannelKind.SIT_SOT, taps, (0,)) for taps in info.sit_sot_in_slices],
        *[(ChannelKind.UNTRACED, (-1,), (0,))] * info.n_untraced_sit_sot,
        *[(ChannelKind.NIT_SOT, (), (0,))] * info.n_nit_sot,
        *[(ChannelKind.NON_SEQUENCE, (0,), ())] * info.n_non_seqs,
    ]
    inner_inputs = [v.type() for v in node.op.inner_inputs]
    remaining_inputs = iter(inner_inputs)
    remaining_outputs = iter(bind_inner_graph(node.op, inner_inputs))
    channels = []
    for outer_input, (kind, input_taps, output_taps) in zip(node.inputs[1:], layout, strict=True):
        inputs = list(islice(remaining_inputs, len(input_taps)))
        channels.append(Channel(kind, outer_input, tuple(input_taps), tuple(output_taps), inputs))
    for channel in select_channels(channels, OUTPUT_ORDER):
        channel.inner_outputs = list(islice(remaining_outputs, len(channel.output_taps)))
    return channels, list(remaining_outputs)


def select_channels(channels: Sequence[Channel], kinds: Iterable[ChannelKind]) -> list[Channel]:
    """Return the `channels` whose kind is in `kinds`, sorted in the order of `kinds`."""
    return [channel for kind in kinds for channel in channels if channel.kind is kind]


def build_scan(
    template: Apply,
    channels: Sequence[Channel],
    until: Sequence[Variable],
    requested: Sequence[Channel],
) -> list[Variable]:
    """Build a scan of `channels`, and return the outputs of the `requested` ones.

    It has the step count and options of the scan `template`. Equal channels are merged, and those
    that neither `requested` nor `until` depends on are dropped.
    """
    representatives, merger = _merge_equal_channels(channels)
    inner_outputs = {c: list(map(merger.merge_graph, c.inner_outputs)) for c in channels}
    until = list(map(merger.merge_graph, until))
    channel_by_input = {v: channel for channel in channels for v in channel.inner_inputs}

    def find_input_channels(variables: Sequence[Variable]) -> list[Channel]:
        return [channel_by_input[v] for v in ancestors(variables) if v in channel_by_input]

    roots = [*(representatives[channel] for channel in requested), *find_input_channels(until)]
    live = set(walk(roots, lambda channel: find_input_channels(inner_outputs[channel])))
    input_channels = [c for c in select_channels(channels, ChannelKind) if c in live]
    output_channels = select_channels(input_channels, OUTPUT_ORDER)
    op = Scan(
        [v for channel in input_channels for v in channel.inner_inputs],
        [*(v for channel in output_channels for v in inner_outputs[channel]), *until],
        _build_scan_info(input_channels, as_while=bool(until)),
        mode=template.op.mode,
        truncate_gradient=template.op.truncate_gradient,
        name=template.op.name,
        allow_gc=template.op.allow_gc,
    )
    node = op.make_node(template.inputs[0], *(channel.outer_input for channel in input_channels))
    outputs = dict(zip(output_channels, node.outputs, strict=True))
    return [outputs[representatives[channel]] for channel in requested]


def _merge_equal_channels(channels: Sequence[Channel]) -> tuple[dict[Channel, Channel], NodeMerger]:
    """Map each channel to the first that equals it, and return a merger that substitutes those.

    This is partition refinement: channels with the same outer input and taps are assumed equal
    until their inner outputs differ under that assumption.
    """
    keys: dict[Channel, Hashable] = {
        c: (c.kind, c.outer_input, c.input_taps, c.output_taps, *(v.type for v in c.inner_inputs))
        for c in channels
    }
    representatives = _choose_representatives(keys)
    while True:
        replacements: dict[Variable, Variable] = {}
        for channel, representative in representatives.items():
            replacements.update(zip(channel.inner_inputs, representative.inner_inputs, strict=True))
        merger = NodeMerger(replacements)
        keys = {
            c: (representatives[c], *map(merger.merge_graph, c.inner_outputs)) for c in channels
        }
        refined = _choose_representatives(keys)
        if refined == representatives:
            return representatives, merger
        representatives = refined


def _choose_representatives(keys: Mapping[Channel, Hashable]) -> dict[Channel, Channel]:
    """Map each channel to the first channel that has the same key."""
    first_by_key: dict[Hashable, Channel] = {}
    return {channel: first_by_key.setdefault(key, channel) for channel, key in keys.items()}


def _build_scan_info(channels: Sequence[Channel], as_while: bool) -> ScanInfo:
    by_kind = {kind: select_channels(channels, [kind]) for kind in ChannelKind}
    return ScanInfo(
        n_seqs=len(by_kind[ChannelKind.SEQUENCE]),
        mit_mot_in_slices=tuple(channel.input_taps for channel in by_kind[ChannelKind.MIT_MOT]),
        mit_mot_out_slices=tuple(channel.output_taps for channel in by_kind[ChannelKind.MIT_MOT]),
        mit_sot_in_slices=tuple(channel.input_taps for channel in by_kind[ChannelKind.MIT_SOT]),
        sit_sot_in_slices=tuple(channel.input_taps for channel in by_kind[ChannelKind.SIT_SOT]),
        n_nit_sot=len(by_kind[ChannelKind.NIT_SOT]),
        n_untraced_sit_sot=len(by_kind[ChannelKind.UNTRACED]),
        n_non_seqs=len(by_kind[ChannelKind.NON_SEQUENCE]),
        as_while=as_while,
    )
