"""Cutting a loss into stages, at the scans that consume its weights."""

import collections
from collections.abc import Iterator, Sequence, Set

from optax_sign._jaxprs.program import Op, Program, Scan
from optax_sign._layers.batches import Batches
from optax_sign._layers.stages import Layers, Segment, Stack

# They treat one layer as they treat the stack.
_VIEWS = "convert_element_type", "transpose", "copy", "sharding_constraint", "reshard"


def plan(
    program: Program, weights: Set[int], batches: Batches
) -> tuple[list[Segment | Layers], Segment]:
    """The stages of a loss, whose value is the first output. The last comes apart.

    What depends on no batch, such as a cast of the weights, is not kept from one stage
    to the next. Each stage that needs it computes it.
    """
    _check_refs(program, batches)
    stacks = {
        i: found
        for i, found in _stacks(program, weights).items()
        if Scan.of(program.ops[i]).length != 0
    }
    cuts, last = {*stacks}, max(stacks, default=0)
    # An effect gets a stage of its own, so that no other has to repeat it.
    cuts |= {i for i, op in enumerate(program.ops[:last]) if not op.may_repeat}
    split = {*batches.split}
    for i, op in enumerate(program.ops):
        if i in cuts or op.effects or split.intersection(op.inputs):
            split.update(op.outputs)
    cutter = _Cutter(program, {*weights, *batches.split}, batches._replace(split=split))
    stages: list[Segment | Layers] = []
    start = 0
    for i in sorted(cuts):
        stages.append(cutter.between(start, i))
        start = i + 1
        stages += (
            cutter.layers(i, stacks[i]) if i in stacks else [cutter.between(i, start)]
        )
    return stages, cutter.to_the_end(start)


class _Cutter:
    """Makes stages in order. Each starts from what those before it have made."""

    def __init__(self, program: Program, known: set[int], batches: Batches) -> None:
        self.program, self.known, self.batches = program, known, batches

    def between(self, start: int, stop: int) -> Segment:
        ops, later = self.program.ops[start:stop], self.program.ops[stop:]
        used = {*self.program.outputs, *(v for op in later for v in op.inputs)}
        outputs = [
            v for op in ops for v in op.outputs if v in used & self.batches.split
        ]
        return self._segment(outputs, ops, self.batches)

    def to_the_end(self, start: int) -> Segment:
        outputs = [*dict.fromkeys(self.program.outputs)]
        return self._segment(outputs, self.program.ops[start:], self.batches)

    def layers(self, i: int, stacks: dict[int, Stack]) -> tuple[Segment, Layers]:
        """A scan, after what it needs that all batches share."""
        op, have = self.program.ops[i], {*self.known, *self.program.constants}
        missing = {v for j, v in enumerate(op.inputs) if j not in stacks} - have
        shared = self._segment(sorted(missing), [], Batches(1, set()))
        self.known.update(op.outputs)
        return shared, Layers(op, Scan.of(op), stacks, self.batches)

    def _segment(self, outputs: list[int], ops: list[Op], batches: Batches) -> Segment:
        effects = [op for op in ops if op.effects]
        needed = self.program.needed(outputs, self.known, effects)
        inputs = self.known & {*outputs, *(v for op in needed for v in op.inputs)}
        self.known.update(outputs)
        return Segment(self.program, sorted(inputs), outputs, effects, batches)


def _check_refs(program: Program, batches: Batches) -> None:
    """Stages pass no derivative through a ref, and interleave the micro-batches."""
    for op in program.ops:
        if op.makes_a_ref:
            raise ValueError("loss makes a ref. Use plain arrays, or the plain step.")
        if batches.size > 1 and "WriteEffect" in op.effects:
            raise ValueError(
                "loss writes to a ref, which micro_batches would do out of order. "
                "Return those values in aux."
            )


def _stacks(program: Program, weights: Set[int]) -> dict[int, dict[int, Stack]]:
    """By a scan's place, and then an input's: the weights that nothing else needs."""
    made_by = {v: op for op in program.ops for v in op.outputs}
    bearing = program.needed(program.outputs[:1])
    uses = collections.Counter(v for op in bearing for v in op.inputs)
    found: dict[int, dict[int, Stack]] = collections.defaultdict(dict)
    free = {*weights}
    for i, op in enumerate(program.ops):
        for j, views in _xs(op, made_by):
            chain = [*(view.inputs[0] for view in views), op.inputs[j]]
            own = any(op is other for other in bearing)
            if chain[0] in free and all(uses[v] == own for v in chain):
                free.remove(chain[0])
                found[i][j] = Stack(chain[0], _layer_axis(views), views)
    if not found:
        raise ValueError(
            "Nothing in loss can be stepped layer by layer. That takes weights which "
            "are stacked in one array, and go to one scan and nowhere else, after at "
            "most a cast or a transpose. For a list of layers or shared weights, use "
            "the plain step: jax.grad, tx.update and optax.apply_updates."
        )
    return found


def _xs(op: Op, made_by: dict[int, Op]) -> Iterator[tuple[int, list[Op]]]:
    """The place of each array that a scan slices, and the views that lead to it."""
    if op.name != "scan":
        return
    for j in range(Scan.of(op).carries.stop, len(op.inputs)):
        views, v = [], op.inputs[j]
        while v in made_by and made_by[v].name in _VIEWS:
            views.append(made_by[v])
            v = made_by[v].inputs[0]
        yield j, views[::-1]


def _layer_axis(views: Sequence[Op]) -> int:
    axis = 0
    for view in reversed(views):
        axis = view.source_axis(axis)
    return axis
